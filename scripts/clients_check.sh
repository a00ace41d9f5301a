#!/usr/bin/env bash
# Take exports through MONAI Label and MONAI Deploy, which get an environment of their own. It needs Linux.
# Usage: clients_check.sh SPLEEN_BUNDLE [3d] [2.5d] [ensemble] [zoo]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
clients=${CLIENTS:-$root/.venv-clients}
python=${BT_PYTHON:-$root/.venv/bin/python}

if ! cmp -s "$root/scripts/clients_requirements.txt" "$clients/installed.txt"; then
    "$python" -m venv "$clients"
    "$clients/bin/pip" install --quiet --constraint "$root/constraints.txt" --requirement "$root/scripts/clients_requirements.txt"
    "$clients/bin/pip" install --quiet --no-deps monailabel==0.8.5
    # Label imports these for DICOM SEG and for debugging pictures, which the check does not use. pydicom-seg needs
    # NumPy 1, and torchvision does not load beside every build of torch.
    packages=$("$clients/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    mkdir -p "$packages/torchvision"
    touch "$packages/pydicom_seg.py"
    echo 'make_grid = save_image = None' > "$packages/torchvision/utils.py"
    cp "$root/scripts/clients_requirements.txt" "$clients/installed.txt"
fi

ulimit -s 32768  # Holoscan, on which Deploy runs, asks for this.
# The network of this namespace is a loopback alone, so no client can reach another host.
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh \
    "$python" "$root/scripts/clients_check.py" "$clients" "$@"
