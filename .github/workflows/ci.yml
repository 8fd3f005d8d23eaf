name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    container:
      image: python:3.11-bookworm
      # The tests start Slurm, and fill a disk, in namespaces of their own.
      options: --privileged
    env:
      HARNESS_TEST_DATA: /tmp/sample-data
    steps:
      - uses: actions/checkout@v4
      # The sample data is not ours to commit, and CI skips no test: see docs/architecture.md.
      - name: Fetch the sample data
        shell: bash
        env:
          DATA_URL: ${{ secrets.TEST_DATA_URL }}
        run: |
          mkdir "$HARNESS_TEST_DATA"
          curl -fsSL "${DATA_URL:?set the secret TEST_DATA_URL}" | tar -xz -C "$HARNESS_TEST_DATA"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
