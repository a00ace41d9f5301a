#!/usr/bin/env bash
# Train, predict and export under other versions than the tests': each in an environment of its own.
# Usage: versions_check.sh [ubuntu] [newest] [oldest]
# The interpreters come from conda-forge, through micromamba or the program that CONDA names.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$root/.venv/bin/uv
conda=${CONDA:-micromamba}
command -v "$conda" > /dev/null || { echo "This needs $conda. Install it, or set CONDA=conda." >&2 && exit 2; }
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
unset PYTHONPATH
export BT_CACHE_DIR=$home/cache

install() {
    local python=$1
    shift
    "$conda" create --quiet --yes --prefix "$PWD/python" --override-channels --channel conda-forge "python=$python"
    "$uv" venv --quiet --python python/bin/python env
    "$uv" pip install --quiet --python env --reinstall-package bundle_trainer "$@" "$root[formats,excel,onnx,mlflow,study]"
}

use() {
    local bt=env/bin/bt
    $bt env
    env/bin/python "$root/scripts/phantoms.py" scans --count 12
    $bt train --data scans --device cpu --epochs 2 --set steps_per_epoch=30 --min-metric 0.7 --out run
    $bt evaluate run --device cpu
    $bt predict run scans/imagesTr --device cpu --format seg.nrrd --out masks
    $bt export run exported --onnx --json | grep '"outcome": "agrees"'
    $bt new seg3d starter
    $bt train starter --data scans --procs 2 --epochs 1 --out ranks
    $bt resume ranks --procs 1 --epochs 2
}

(($#)) || set -- ubuntu newest oldest
for versions in "$@"; do
    mkdir "$home/$versions" && cd "$home/$versions"
    grep -v '^torch==' "$root/constraints.txt" > without_torch.txt
    case $versions in
        ubuntu) install 3.12.3 --constraint without_torch.txt torch==2.11.0 ;;  # The Python of Ubuntu 24.04.
        newest) install 3.13 --constraint "$root/constraints.txt" ;;  # The newest that MONAI lists.
        oldest)
            "$uv" pip compile --quiet --python-version 3.11 --resolution lowest-direct --output-file oldest.txt \
                --extra={formats,excel,onnx,mlflow,study} "$root/pyproject.toml"
            install 3.11 --constraint oldest.txt ;;
        *) echo "There are no versions named $versions. Choose from ubuntu, newest and oldest." >&2 && exit 2 ;;
    esac
    use > log 2>&1 &
    wait $! || { cat log && echo "bt fails with the $versions versions." >&2 && exit 1; }
    echo "bt works with the $versions versions: $(env/bin/python -V), $("$uv" pip freeze --quiet --python env | grep -E '^(monai|torch|numpy)==' | xargs)"
    cd "$home" && rm -rf "$versions"
done
