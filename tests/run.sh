#!/bin/sh
# Installs the test dependencies in .venv, real learn2learn among them, and runs the tests.
# Arguments go to pytest. Building learn2learn needs a C compiler.
set -eu
cd "$(dirname "$0")/.."
[ -d .venv ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet "pip>=23.1"
.venv/bin/python -m pip install --quiet torch==2.13.0 --editable ".[test]"
CFLAGS=-O0 .venv/bin/python -m pip install --quiet --no-deps learn2learn==0.2.0 \
    --config-settings=--build-option=build_ext
# learn2learn imports torchvision, but no test uses it. The Python code of this release imports
# beside any torch and on any Python, though its wheels stop at 3.11.
site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
[ -d "$site/torchvision" ] || .venv/bin/python -m pip install --quiet --no-deps \
    --python-version 3.11 --only-binary :all: --target "$site" torchvision==0.16.2
exec .venv/bin/python -m pytest --numprocesses auto --dist worksteal "$@"
