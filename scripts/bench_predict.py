"""Time `bt predict` against the zoo's spleen bundle under stock MONAI, and measure its memory on large scans.

The scans are painted around real masks, and the weights are random: neither changes the work.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import torch
from bench_workloads import paint_ct
from monai.bundle import ConfigParser

BT = ["-m", "bundle_trainer"]


def measured(*arguments: object, folder: Path | None = None) -> tuple[float, float]:
    """Run Python, and return its seconds and the peak memory of its largest process, in GB."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace")[-3000:])
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def with_weights(spleen: Path, folder: Path, classes: int) -> Path:
    """Copy the bundle, with so many outputs."""
    shutil.copytree(spleen, folder)
    for file in (folder / "configs" / name for name in ("train.json", "inference.json")):
        text = file.read_text().replace('"out_channels": 2', f'"out_channels": {classes}')
        if classes > 2:  # Its last residual unit, from all classes to all, would take most of the time.
            text = text.replace('"num_res_units": 2', '"num_res_units": 0')
        file.write_text(text.replace('"to_onehot": 2', f'"to_onehot": {classes}'))
    metadata = json.loads((folder / "configs" / "metadata.json").read_bytes())
    names = {str(number): f"class_{number}" for number in range(classes)}
    metadata["network_data_format"]["outputs"]["pred"] |= {"num_channels": classes, "channel_def": names}
    (folder / "configs" / "metadata.json").write_text(json.dumps(metadata))
    parser = ConfigParser()
    parser.read_config(folder / "configs" / "inference.json")
    torch.manual_seed(0)
    weights = parser.get_parsed_content("network_def").state_dict()
    # The last layer starts by saying background, or the mask would be noise, which is slow to score.
    weights[next(name for name in reversed(weights) if name.endswith("bias"))][0] += 0.5
    (folder / "models").mkdir(exist_ok=True)
    torch.save(weights, folder / "models" / "model.pt")
    return folder


def with_slices(case: dict[str, str], folder: Path, count: int) -> Path:
    """Write a case again with so many slices over the same length, and return its list."""
    folder.mkdir()
    for key, dtype in (("image", np.int16), ("label", np.uint8)):
        scan = nib.load(case[key])
        chosen = np.arange(count) * scan.shape[2] // count
        affine = scan.affine @ np.diag([1, 1, scan.shape[2] / count, 1])
        nib.save(nib.Nifti1Image(np.asarray(scan.dataobj).astype(dtype)[..., chosen], affine), folder / f"{key}.nii.gz")
    (folder / "list.json").write_text(json.dumps([{key: f"{key}.nii.gz" for key in case}]))
    return folder / "list.json"


def speed(bundle: Path, images: list[str], out: Path, repeats: int) -> str:
    stock = ["-m", "monai.bundle", "run", "--config_file", next(bundle.glob("configs/inference.*"))]
    stock += ["--bundle_root", bundle, "--datalist", json.dumps(images), "--output_dir", out / "stock"]
    ours = [*BT, "predict", bundle, *images, "--out", out / "ours", "--overwrite"]
    times = [(measured(*stock, folder=bundle)[0], measured(*ours)[0]) for _ in range(repeats)]
    theirs, own = map(median, zip(*times, strict=True))
    pairs = zip(*(sorted((out / name).rglob("*.nii.gz")) for name in ("stock", "ours")), strict=True)
    masks = [[np.asarray(nib.load(file).dataobj) for file in pair] for pair in pairs]
    other, found = sum(np.count_nonzero(a != b) for a, b in masks), sum(np.count_nonzero(a) for a, _ in masks)
    return f"{own:.1f} s against {theirs:.1f} s: {theirs / own:.2f}×. {other} voxels differ, of {found} found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spleen", type=Path, required=True, help="the model zoo's spleen_ct_segmentation")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BT_TEST_DATA", "../shared/data")))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    masks = sorted((arguments.data.resolve() / "spleen_labels" / "labelsTr").glob("spleen_*.nii.gz"))[:3]
    if not masks:
        parser.error(f"{arguments.data} has no spleen_labels. Give the benchmark's data with --data.")
    with tempfile.TemporaryDirectory(prefix="bt-bench-") as scratch:
        root = Path(scratch)
        cases = [paint_ct(mask, root / "scans") for mask in masks]
        images, bundle = [case["image"] for case in cases], with_weights(arguments.spleen, root / "two", 2)
        print("| Prediction | Result |\n|---|---|")
        print(
            f"| Three CTs, median of {arguments.repeats} | {speed(bundle, images, root, arguments.repeats)} |",
            flush=True,
        )
        if not arguments.memory:
            return
        long, many = with_slices(cases[0], root / "long", 600), with_weights(arguments.spleen, root / "many", 100)
        commands = {
            "Predict 512×512×600": ("predict", bundle, long),
            "Evaluate the same": ("evaluate", bundle, "--data", long),
            "Predict one CT with 100 classes": ("predict", many, images[0]),
        }
        for number, (name, command) in enumerate(commands.items()):
            seconds, peak = measured(*BT, *command, "--out", root / f"out{number}")
            print(f"| {name} | {peak:.2f} GB, {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
