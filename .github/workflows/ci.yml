name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The sample data is not ours to commit, and CI skips no test: see docs/architecture.md.
      - name: Fetch the sample data
        env:
          DATA_URL: ${{ secrets.TEST_DATA_URL }}
        run: |
          mkdir -p "$RUNNER_TEMP/data"
          curl --fail --silent --show-error --location "${DATA_URL:?set the secret TEST_DATA_URL}" | tar -xz -C "$RUNNER_TEMP/data"
      - run: sudo --preserve-env env "PATH=$PATH" "HARNESS_TEST_DATA=$RUNNER_TEMP/data" bash .ci/run
