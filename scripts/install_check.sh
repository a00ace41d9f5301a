#!/usr/bin/env bash
# Install as a user would, with no extras and away from the checkout, and then train.
# Usage: install_check.sh wheel|git
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
cd "$home"
unset PYTHONPATH
export BT_CACHE_DIR=$home/cache

"${PYTHON:-python3}" -m venv env
case ${1:-} in
    wheel) env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root" && source=$(echo dist/*.whl) ;;
    git) source=git+file://$root@$(git -C "$root" rev-parse HEAD) ;;
    *) echo "Say where to install from: wheel or git." >&2 && exit 2 ;;
esac
env/bin/pip install --quiet --constraint "$root/constraints.txt" "$source"

env/bin/python "$root/scripts/phantoms.py" scans
env/bin/bt new seg3d bundle
env/bin/bt train bundle --data scans --dry-run > /dev/null
env/bin/bt train --data scans --epochs 5 --min-metric 0.25 --out run
env/bin/bt export run exported
test -s run/report.html
echo "The install from $1 works."
