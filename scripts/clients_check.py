"""Take exports of small runs through MONAI Label's server and MONAI Deploy. clients_check.sh starts it."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from phantoms import phantom
from pydicom.uid import generate_uid

from bundle_trainer import api, load

PORT, CASES, SAME, LEARNT = 8000, 8, 0.99, 0.6
BRIEF = {"steps_per_epoch": 25, "num_workers": 0}
SMALL_SPLEEN = {
    "train#random_transforms#0#spatial_size": [32] * 3,
    "validate#inferer#roi_size": [32] * 3,
    "network_def#channels": [8, 16, 16, 16, 16],
    "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.01},
    "train#dataloader#num_workers": 0,
    "validate#dataloader#num_workers": 0,
    "val_interval": 4,
}


@dataclass(frozen=True)
class Kind:
    """A model, by its scans and the options of its run. MONAI Label trains it for `epochs`."""

    options: dict[str, Any]
    epochs: int
    shape: tuple[int, ...] = (24, 36, 24)
    spacing: tuple[float, ...] = (2, 2, 2.5)
    planned: dict[str, int] = field(default_factory=dict)


# Label's epochs are far fewer than the config's for the first, and more for the second.
KINDS = {
    "3d": Kind({"epochs": 2, "set": BRIEF}, 3),
    "2.5d": Kind({"set": BRIEF | {"epochs": 2}}, 5, (48, 64, 7), (1, 1, 3), {"neighbours": 1}),
    "ensemble": Kind({"epochs": 2, "set": BRIEF, "folds": 2}, 3),
    "zoo": Kind({"epochs": 40, "set": SMALL_SPLEEN, "classes": "auto", "pretrained": False}, 50, (26, 36, 28)),
}


def write_scans(folder: Path, kind: Kind) -> None:
    """The last case is for no training, and is also a DICOM series."""
    random, affine = np.random.default_rng(0), np.diag([*np.multiply(kind.spacing, (-1, -1, 1)), 1])
    for number in range(CASES + 1):
        image, label = phantom(random, kind.shape, 3)
        image = (image * 40 / np.median(image)).astype(np.int16)
        for name, voxels in (("images", image), ("labels", label)):
            file = folder / ("scans" if number < CASES else "new") / name / f"case{number}.nii.gz"
            file.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(voxels, affine), file)
    (folder / "series").mkdir()
    tags = {"0008|0060": "CT", "0020|000d": generate_uid(), "0020|000e": generate_uid(), "0020|0037": r"1\0\0\0\1\0"}
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number, pixels in enumerate(image.T):
        picture = sitk.GetImageFromArray(pixels)
        picture.SetSpacing(kind.spacing[:2])
        place = {"0020|0032": rf"0\0\{number * kind.spacing[2]}", "0020|0013": str(number + 1)}
        for tag, value in (tags | place | {"0020|0011": "1"}).items():
            picture.SetMetaData(tag, value)
        writer.SetFileName(str(folder / "series" / f"{number}.dcm"))
        writer.Execute(picture)


def voxels(file: Path) -> np.ndarray:
    return np.asarray(nib.load(file).dataobj)


def swapped(mask: np.ndarray) -> np.ndarray:
    return np.array([0, 2, 1], np.uint8)[mask]


def require(what: str, mask: np.ndarray, wanted: np.ndarray, least: float = 0, most: float = 1) -> None:
    """Hold the mean Dice of the classes within bounds. A class that neither mask has counts as missed."""
    pairs = [(mask == value, wanted == value) for value in (1, 2)]
    dice = np.mean([2 * (one & other).sum() / max(one.sum() + other.sum(), 1) for one, other in pairs])
    print(f"  {what}: Dice {dice:.4f}", flush=True)
    if not least <= dice <= most:
        sys.exit(f"That is not between {least} and {most}.")


@contextmanager
def client(environment: Path, folder: Path, *command: Any, path: str = "") -> Iterator[subprocess.Popen[bytes]]:
    """Run the clients' Python, and show its output if anything fails."""
    log = folder / "client.log"
    with log.open("w") as output:
        variables = os.environ | {"PYTHONPATH": path, "HOME": str(folder), "TMPDIR": str(folder)}
        arguments = [environment / "bin" / "python", *map(str, command)]
        process = subprocess.Popen(arguments, cwd=folder, env=variables, stdout=output, stderr=output)
    try:
        yield process
    except BaseException:
        print(log.read_text("utf-8", "replace")[-20000:], file=sys.stderr)
        raise
    finally:
        process.kill()
        process.wait()


def check_deploy(environment: Path, folder: Path, bundle: Path, expected: np.ndarray) -> None:
    plain = shutil.copytree(bundle, folder / "plain", ignore=shutil.ignore_patterns("model.ts"))
    forms = {"model.ts": bundle / "models" / "model.ts", "the folder": bundle, "the folder without model.ts": plain}
    for number, (name, form) in enumerate(forms.items()):
        mask, script = folder / f"deploy{number}.npy", Path(__file__).resolve().with_name("clients_deploy.py")
        path = str(bundle) if form.is_file() else ""
        with client(environment, folder, script, form, folder / "series", mask, path=path) as process:
            process.wait()
            require(f"Deploy with {name}, against `bt predict`", np.load(mask), expected, SAME)


def ask(method: str, path: str, body: bytes | None = None, kind: str = "application/json") -> bytes:
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}/{path}", body, {"Content-Type": kind}, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return answer.read()


def submit(case: str, file: Path) -> None:
    edge = os.urandom(16).hex()
    head = f'--{edge}\r\nContent-Disposition: form-data; name="label"; filename="{file.name}"\r\n\r\n'
    body = head.encode() + file.read_bytes() + f"\r\n--{edge}--\r\n".encode()
    ask("PUT", f"datastore/label?image={case}", body, f"multipart/form-data; boundary={edge}")


def check_label(environment: Path, folder: Path, bundle: Path, image: Path, epochs: int) -> None:
    """The submitted masks have their classes swapped, which the model can only have from them."""
    app = shutil.copytree(environment / "monailabel" / "sample-apps" / "monaibundle", folder / "app")
    bundle = shutil.copytree(bundle, app / "model" / "ours")
    shutil.copy(image, studies := shutil.copytree(folder / "scans" / "images", folder / "studies"))
    truth, received = swapped(voxels(image.parents[1] / "labels" / image.name)), folder / "mask.nii.gz"

    def infer(when: str) -> np.ndarray:
        received.write_bytes(ask("POST", f"infer/ours?image=case{CASES}&output=image"))
        require(f"Label {when}, against `bt predict`", voxels(received), load(bundle).predict(image).mask, SAME)
        return voxels(received)

    # With its default source, the app would ask the zoo for its list of bundles.
    conf = ("--conf", "models", "ours", "--conf", "zoo_source", "github", "--conf", "sam2", "false")
    start = ("-m", "monailabel.main", "start_server", "--host", "127.0.0.1", "--port", PORT)
    with client(environment, folder, *start, "--app", app, "--studies", studies, *conf) as server:
        while server.poll() is None:
            with suppress(OSError):
                ask("GET", "info/")
                break
            time.sleep(1)
        require("Label before training, against the new classes", infer("before training"), truth, most=LEARNT / 2)
        for file in sorted((folder / "scans" / "labels").iterdir()):
            nib.save(nib.Nifti1Image(swapped(voxels(file)), nib.load(file).affine), received)
            submit(file.name.removesuffix(".nii.gz"), received)
        ask("POST", "train/ours", json.dumps({"model": "ours", "max_epochs": epochs, "device": "cpu"}).encode())
        while (status := json.loads(ask("GET", "train/"))["status"]) in ("SUBMITTED", "RUNNING"):
            time.sleep(1)
        if status != "DONE":
            sys.exit(f"Label's training ended with {status}.")
        require(f"Label after {epochs} epochs, against the new classes", infer("after training"), truth, LEARNT)


def check(name: str, environment: Path, spleen: Path, folder: Path) -> None:
    kind, image = KINDS[name], folder / "new" / "images" / f"case{CASES}.nii.gz"
    write_scans(folder, kind)
    train = api.cross_validate if "folds" in kind.options else api.train
    run = train(spleen if name == "zoo" else None, data=folder / "scans", out=folder / "run", **kind.options)
    bundle = api.export(run, folder / "export", torchscript=True, check=False)
    config = next(bundle.glob("configs/inference.[jy]*")).read_text("utf-8")
    if lacking := [id for id, value in kind.planned.items() if f"{id}: {value}" not in config]:
        sys.exit(f"The plan is not {name}: its {lacking[0]} is another.")
    check_deploy(environment, folder, bundle, load(run).predict(image).mask)
    check_label(environment, folder, bundle, image, kind.epochs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="the virtual environment that holds the clients")
    parser.add_argument("spleen", type=Path, help="the zoo's spleen_ct_segmentation")
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)}; all by default")
    given = parser.parse_args()
    if unknown := set(given.kinds) - KINDS.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(KINDS)}")
    for name in given.kinds or KINDS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["BT_CACHE_DIR"] = f"{scratch}/cache"
            check(name, given.environment.resolve(), given.spleen.resolve(), Path(scratch))
    print("The exports work in MONAI Label and MONAI Deploy.")
