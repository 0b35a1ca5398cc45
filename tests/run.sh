#!/bin/sh
# Installs the test dependencies in .venv, real learn2learn among them, and runs the tests.
# Arguments go to pytest. Building learn2learn needs a C compiler.
set -eu
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet "pip>=23.1"
.venv/bin/python -m pip install --quiet torch==2.13.0 --editable ".[test]"
# learn2learn imports torchvision, but no test uses it. This release imports beside any torch.
CFLAGS=-O0 .venv/bin/python -m pip install --quiet --no-deps learn2learn==0.2.0 \
    torchvision==0.16.2 --config-settings=--build-option=build_ext
exec .venv/bin/python -m pytest "$@"
