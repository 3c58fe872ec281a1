#!/usr/bin/env bash
# Sets up the environment if need be, then runs forge_lab. docs/install.md has the details.
set -euo pipefail

usage() {
    cat <<'END'
./run.sh [ARGS]        run every notebook: forge-lab run all ARGS
./run.sh lab [ARGS]    open JupyterLab on the notebooks
./run.sh kernel        add the kernel forge_lab to a Jupyter that is already running
./run.sh test [ARGS]   run the tests with pytest
./run.sh setup         only make the environment

Example: ./run.sh -p preset smoke

FORGE_LAB_TORCH      rocm, cuda, cpu or a wheel index's URL (default: keep the torch that is there,
                     or install the build that suits the machine)
FORGE_LAB_PYTHON     the Python to start from (default: the first on PATH that has torch, else python3)
FORGE_LAB_VENV       the environment's folder (default: .venv in the checkout)
FORGE_LAB_WORK_DIR   where results go (default: work in the checkout)
END
}

absolute() { case $1 in /*) echo "$1" ;; *) echo "$PWD/$1" ;; esac; }

find_python() {
    local name
    for name in ${FORGE_LAB_PYTHON:+"$FORGE_LAB_PYTHON"} python3 python python3.{14,13,12,11,10}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 10))' >/dev/null 2>&1; then
            echo "$name"
            return
        elif [[ $name == "${FORGE_LAB_PYTHON:-}" ]]; then
            break
        fi
    done
    echo "run.sh: found no Python 3.10 or later${FORGE_LAB_PYTHON:+ at $FORGE_LAB_PYTHON}." \
        "Install one, or give its path in FORGE_LAB_PYTHON." >&2
    return 1
}

command=run
case ${1:-} in
    -h | --help | help) usage; exit ;;
    lab | kernel | test | setup) command=$1; shift ;;
    "" | -*) ;;
    *) echo "run.sh: there is no command '$1'." >&2; usage >&2; exit 2 ;;
esac

script=$(readlink -f -- "${BASH_SOURCE[0]}" 2>/dev/null || absolute "${BASH_SOURCE[0]}")
checkout=$(CDPATH='' cd -- "$(dirname -- "$script")" && pwd -P)
venv=$(absolute "${FORGE_LAB_VENV:-$checkout/.venv}")
# Absolute, because JupyterLab starts each kernel in its notebook's folder.
FORGE_LAB_WORK_DIR=$(absolute "${FORGE_LAB_WORK_DIR:-$checkout/work}")
export FORGE_LAB_WORK_DIR

python=$(find_python)
if [[ $command == test ]]; then
    "$python" "$checkout/scripts/make_env.py" "$venv" dev
else
    "$python" "$checkout/scripts/make_env.py" "$venv"
fi
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH

case $command in
    setup) printf 'The environment is ready. To use forge-lab directly: source %q\n' "$venv/bin/activate" ;;
    run) exec "$venv/bin/forge-lab" run all "$@" ;;
    lab)
        # Jupyter refuses root unless told, and most GPU containers have no other user. Its token stays on.
        if [[ $EUID == 0 ]]; then set -- --allow-root "$@"; fi
        exec "$venv/bin/python" -m jupyterlab --ServerApp.root_dir="$checkout" \
            --LabApp.default_url=/lab/tree/notebooks/start_here.ipynb "$@"
        ;;
    kernel)
        "$venv/bin/python" -m ipykernel install --user --name forge_lab --display-name forge_lab \
            --env FORGE_LAB_WORK_DIR "$FORGE_LAB_WORK_DIR" --env PATH "$venv/bin:\${PATH}"
        # The widgets' JavaScript is served by Jupyter, not by the kernel, and that Jupyter may lack it.
        "$venv/bin/python" "$checkout/scripts/share_widgets.py"
        echo "Reload Jupyter's page, open a notebook, and choose Kernel > Change Kernel > forge_lab."
        ;;
    test)
        # With no path among ARGS, pytest would search the current folder, which may be any folder.
        for argument in "$@"; do
            if [[ -e ${argument%%::*} ]]; then
                exec "$venv/bin/python" -m pytest -c "$checkout/pyproject.toml" "$@"
            fi
        done
        cd -- "$checkout"
        # The whole suite is shared among the cores, a file at a time, since a file's tests share fixtures.
        if [[ $# == 0 ]]; then set -- -n logical --maxprocesses 4 --dist loadfile; fi
        exec "$venv/bin/python" -m pytest "$@"
        ;;
esac
