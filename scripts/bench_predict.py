"""Time prediction: the zoo's spleen bundle against stock MONAI, four networks, a loaded model and large scans.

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
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import torch
from bench_workloads import paint_ct
from monai.bundle import ConfigParser

BT = ["-m", "bundle_trainer"]
# A caller in Python, who has none of the `bt` program's settings. It prints the seconds of a case, and of its windows.
LOADED = """
import sys, time, bundle_trainer
model = bundle_trainer.load(sys.argv[1])
image = model.pipeline.load({"image": sys.argv[2]}).image
model.predict(sys.argv[2])
for call in (lambda: model.predict(sys.argv[2]), lambda: list(model.backend.slabs(image, None))):
    started = time.perf_counter()
    call()
    print(time.perf_counter() - started)
"""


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
    # The last layer starts by saying background, or the mask would be noise, which is slow to score. Each of many
    # classes is left a probability near 1e-5, as in the background of a trained network.
    weights[next(name for name in reversed(weights) if name.endswith("bias"))][0] += 0.5 if classes == 2 else 11.5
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


def speed(bundle: Path, images: list[str], out: Path, repeats: int, speeds: Sequence[str] = ("safe",)) -> Iterator[str]:
    stock = ["-m", "monai.bundle", "run", "--config_file", next(bundle.glob("configs/inference.*"))]
    stock += ["--bundle_root", bundle, "--datalist", json.dumps(images), "--output_dir", out / "stock"]
    times: dict[str, list[float]] = {name: [] for name in ("stock", *speeds)}
    for _ in range(repeats):
        for name, own in times.items():
            shutil.rmtree(out / name, ignore_errors=True)  # `bt` would keep the masks that it finds.
            ours = [*BT, "predict", bundle, *images, "--out", out / name, "--speed", name]
            own.append(measured(*stock, folder=bundle)[0] if name == "stock" else measured(*ours)[0])
    theirs = median(times.pop("stock"))
    for name, own in times.items():
        pairs = zip(*(sorted((out / each).rglob("*.nii.gz")) for each in ("stock", name)), strict=True)
        masks = [[np.asarray(nib.load(file).dataobj) for file in pair] for pair in pairs]
        other, found = sum(np.count_nonzero(a != b) for a, b in masks), sum(np.count_nonzero(a) for a, _ in masks)
        ratio = f"{median(own):.1f} s against {theirs:.1f} s: {theirs / median(own):.2f}×"
        yield f"{ratio}. {other} voxels differ, of {found} found"


def loaded(bundle: Path, image: str) -> Iterator[tuple[str, str]]:
    whole, network = map(float, subprocess.check_output([sys.executable, "-c", LOADED, bundle, image]).split())
    yield "A loaded `Predictor`, one CT", f"{whole:.2f} s, of which the network's windows take {network:.2f} s"


def with_memory(commands: dict[str, tuple[object, ...]], folder: Path) -> Iterator[tuple[str, str]]:
    for number, (name, command) in enumerate(commands.items()):
        out = folder / f"out{number}"
        seconds, peak = measured(*BT, *command, "--out", out)
        files = "".join(f", {file.stat().st_size / 1e6:.0f} MB on disk" for file in out.glob("*_probabilities*"))
        yield name, f"{seconds:.1f} s, {peak:.2f} GB{files}"


def many_classes(spleen: Path, image: str, folder: Path) -> Iterator[tuple[str, str]]:
    plain = ("predict", with_weights(spleen, folder / "bundle", 118), image)
    commands = {"One CT with 118 classes": plain, "The same with `--probabilities`": (*plain, "--probabilities")}
    yield from with_memory(commands, folder)


def long_scan(bundle: Path, case: dict[str, str], folder: Path) -> Iterator[tuple[str, str]]:
    long = with_slices(case, folder, 600)
    commands = {"A CT of 512×512×600": ("predict", bundle, long), "Evaluating it": ("evaluate", bundle, "--data", long)}
    yield from with_memory(commands, folder)


def main() -> None:
    parts = ("commands", "loaded", "classes", "windows", "long")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spleen", type=Path, required=True, help="the model zoo's spleen_ct_segmentation")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BT_TEST_DATA", "../shared/data")))
    parser.add_argument("--repeats", type=int, default=1, help="how often the three CTs are predicted")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:-1], help="by default all but the last")
    arguments = parser.parse_args()
    masks = sorted((arguments.data.resolve() / "spleen_labels" / "labelsTr").glob("spleen_*.nii.gz"))[:3]
    if not masks:
        parser.error(f"{arguments.data} has no spleen_labels. Give the benchmark's data with --data.")
    with tempfile.TemporaryDirectory(prefix="bt-bench-") as scratch:
        root, speeds = Path(scratch), ("safe", "max")
        cases = [paint_ct(mask, root / "scans") for mask in masks]
        images, bundle = [case["image"] for case in cases], with_weights(arguments.spleen, root / "two", 2)
        against_stock = speed(bundle, images, root, arguments.repeats, speeds)
        rows = {
            "commands": zip((f"Three CTs, `{each}`" for each in speeds), against_stock, strict=True),
            "loaded": loaded(bundle, images[-1]),
            "classes": many_classes(arguments.spleen, images[-1], root / "many"),
            "long": long_scan(bundle, cases[0], root / "long"),
        }
        print("| Prediction | Result |\n|---|---|")
        for name, result in (row for part in rows if part in arguments.only for row in rows[part]):
            print(f"| {name} | {result} |", flush=True)
    if "windows" in arguments.only:  # In a process of its own, whose settings must not reach stock MONAI.
        print(flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name("bench_windows.py")], check=True)


if __name__ == "__main__":
    main()
