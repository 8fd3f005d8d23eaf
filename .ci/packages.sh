#!/usr/bin/env bash
# The programs that the tests need: compilers, QEMU, two browsers with their drivers, LaTeX, a Chinese font and Slurm.
set -euo pipefail
if ! type c++ aarch64-linux-gnu-g++ qemu-aarch64 chromium chromedriver firefox-esr pdflatex >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++ g++-aarch64-linux-gnu qemu-user \
    chromium chromium-driver firefox-esr texlive-latex-base texlive-latex-recommended fonts-wqy-microhei
fi
# Debian 12 has no package of Firefox's driver.
if ! command -v geckodriver >/dev/null; then
  micromamba create --yes --quiet --prefix /opt/geckodriver --override-channels --channel conda-forge geckodriver
  ln -sf /opt/geckodriver/bin/geckodriver /usr/local/bin/geckodriver
fi
"$(dirname "$0")/slurm.sh" install
