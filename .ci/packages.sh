#!/usr/bin/env bash
# Debian's packages that the tests need: a compiler, a browser, LaTeX, a Chinese font and Slurm.
set -euo pipefail
if ! (command -v c++ && command -v chromium && command -v chromedriver && command -v pdflatex) >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++ chromium chromium-driver \
    texlive-latex-base texlive-latex-recommended fonts-wqy-microhei
fi
"$(dirname "$0")/slurm.sh" install
