#!/bin/sh
# Installs this checkout, editable and with the named extras, into a virtual environment that it makes if need be.
#
#     tools/venv.sh .venv test,lint
set -eu

venv=$1 extras=$2
tools=$(dirname "$0")

find_python() {
    for name in ${BASE_PYTHON:-python3 python3.13 python3.12 python3.11}; do
        "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$name" && return
    done
    return 1
}

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    PYTHON=$(find_python || echo python3) "$tools/system.sh" python
    base=$(find_python) || {
        echo "Keras 3.16 needs Python 3.11 or later. Install one, and name it: make BASE_PYTHON=/path/to/python" >&2
        exit 1
    }
    echo "Making the environment $venv"
    if [ "$(getconf LONG_BIT)" = 32 ]; then # PyPI has no wheels for it, so take what the distribution has built.
        PYTHON=$base "$tools/system.sh" board
        "$base" -m venv --system-site-packages "$venv"
        "$venv/bin/python" -m pip install --no-build-isolation ml_dtypes==0.5.4 # Isolated, it would compile NumPy.
    else
        "$base" -m venv "$venv"
    fi
fi

echo "Installing keras-gpubackend[$extras] into $venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$tools/..[$extras]"
