#!/usr/bin/env bash
# .ci/llama-server.sh FOLDER
# Installs conda-forge's llama.cpp, whose server the tests run, into FOLDER/bin. That build is too slow for timings.
set -euo pipefail
command -v llama-server >/dev/null && exit
if ! command -v micromamba >/dev/null; then
  echo "error: the tests need llama-server on PATH, or micromamba to install it" >&2
  exit 1
fi
micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
