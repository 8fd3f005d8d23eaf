#!/usr/bin/env bash
# Debian's packages that the tests need: a compiler, a browser and Slurm.
set -euo pipefail
if ! (command -v c++ && command -v chromium && command -v chromedriver) >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++ chromium chromium-driver
fi
"$(dirname "$0")/slurm.sh" install
