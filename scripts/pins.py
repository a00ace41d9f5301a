"""Show that a refactoring changes no result: record what `bt` gives before and after it, and compare the records.

    python scripts/pins.py record before --source OLD_CHECKOUT [--only NAME ...] [--zoo ZOO]
    python scripts/pins.py record after
    python scripts/pins.py compare before after

Records are exact, so they compare only on one machine with one set of libraries. The scenarios use nothing but what
the manual shows. None has a time limit, without which the planner's measured pace changes only a comment.
"""

import argparse
import csv
import hashlib
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import yaml
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from released_runs import write_boxes
from slice_files import slice_config, write_slice_bundle, write_slices
from support import DICE, flat_config, nested_config, overlay, write_bundle, write_scans
from whole_image_files import whole_image_config, write_table

# It starts in an empty folder, and fills `runs`, `results` and `exports`.
Scenario = Callable[[], None]
ROOT, SCANS, BUNDLE = Path(__file__).resolve().parents[1], Path("scans"), Path("bundle")
FIXED = {"deterministic": True, "device": "cpu", "workers": 0}
REGIONS, TWO_CHANNELS = "whole=1+2,core=2", {"channels": ("t2", "flair")}
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
# What is read of the files that a scenario leaves in its folder.
PINNED = (
    *(f"runs/**/{name}.json" for name in ("run", "config", "model", "split", "folds", "postprocessing")),
    "runs/**/metrics.jsonl",
    "runs/**/auto/configs/*",
    "runs/**/models/model.pt",
    "results/**/*",
    "exports/*/configs/*",
    "exports/*/models/*.pt",
)
OF_A_RUN = ("status", "epochs_done", "best", "weights", "adaptation", "ids", "seed", "stopped_by")
TIMES = {"seconds", "created"}
MOST_SHOWN = 12


def bt(command: str, *arguments: Any, **options: Any) -> Any:
    return getattr(import_module("bundle_trainer.api"), command)(*arguments, **options)


def note(name: str, content: Any) -> None:
    Path("results").mkdir(exist_ok=True)
    Path("results", f"{name}.json").write_text(json.dumps(content, default=str))


def use(name: str, images: Path, **options: Any) -> None:
    bt("evaluate", f"runs/{name}", out=f"results/{name}_scores")
    bt("predict", f"runs/{name}", images, out=f"results/{name}_predictions", **options)
    bt("export", f"runs/{name}", f"exports/{name}", check=False)


def train_and_use(bundle: Path | None, data: Path, **options: Any) -> None:
    bt("train", bundle, data=data, out="runs/a", **FIXED, **options)
    use("a", data)


def nested() -> None:
    """Also a resume, the options of prediction, and an export as a model and as the start of a fine-tuning."""
    data = write_scans(SCANS, count=6)
    bt("train", write_bundle(BUNDLE, nested_config(), multi_gpu=overlay()), data=data, epochs=6, out="runs/a", **FIXED)
    bt("resume", "runs/a", epochs=8)
    use("a", data, probabilities=True, mirror=True)
    bt("predict", "exports/a", data, out="results/exported_predictions")
    bt("train", "exports/a", data=data, epochs=1, classes="left,right", label_map="1=2", out="runs/tuned", **FIXED)


def flat() -> None:
    train_and_use(write_bundle(BUNDLE, flat_config(), suffix="yaml"), write_scans(SCANS, count=6), epochs=4)


def adapted(scans: dict[str, Any], **options: Any) -> None:
    train_and_use(write_bundle(BUNDLE, nested_config()), write_boxes(SCANS, **scans), epochs=12, **options)


def slices() -> None:
    options = {"group_by": "(.*)_", "val_split": 0.5, "label_map": "255=1", "epochs": 8, "boundary_loss": 0.3}
    bt("train", write_slice_bundle(BUNDLE, slice_config()), data=write_slices(SCANS), out="runs/a", **FIXED, **options)
    use("a", SCANS / "img")


def classifier() -> None:
    options = {"data": write_table(SCANS, count=24), "labels": "kind", "classes": "auto", "val_split": 0.34} | FIXED
    bt("train", bt("new", "classify2d", BUNDLE), epochs=2, set={"image_size": [32, 32]}, out="runs/a", **options)
    use("a", SCANS / "images")


def own_findings() -> None:
    metric = {"val_auc": {"_target_": "ROCAUC", "output_transform": DICE["output_transform"]}}
    write_bundle(BUNDLE, whole_image_config(2, "torch.nn.BCEWithLogitsLoss", metric))
    (BUNDLE / "configs" / "metadata.json").write_text("{}")
    table = write_table(SCANS, count=24, blanks=True)
    bt("train", BUNDLE, data=table, labels=["spot", "band"], val_split=0.34, epochs=2, out="runs/a", **FIXED)
    use("a", SCANS / "images")


def planned_masks(scans: dict[str, Any], **options: Any) -> None:
    train_and_use(None, write_boxes(SCANS, **scans), epochs=2, lr=0.02, set={"steps_per_epoch": 8}, **options)


def planned_whole_images(labels: list[str], **scans: Any) -> None:
    """Two runs, so that there is something to compare."""
    options = {"data": write_table(SCANS, count=24, **scans), "labels": labels, "val_split": 0.34, "split_seed": 0}
    small = {"steps_per_epoch": 4, "block_inplanes": [8, 8, 8, 8]}
    for seed, name in enumerate("ab"):
        bt("train", **options, **FIXED, epochs=2 - seed, seed=seed, set=small, out=f"runs/{name}")
    use("a", SCANS / "images")
    note("comparison", bt("compare", "runs/a", "runs/b"))


def folds() -> None:
    data, bundle = write_boxes(SCANS), write_bundle(BUNDLE, nested_config())
    bt("cross_validate", bundle, data=data, classes="auto", folds=2, epochs=10, out="runs/cv", **FIXED)
    bt("evaluate", "runs/cv", choose_postprocessing=True, out="results/chosen_scores")
    use("cv", data)
    bt("evaluate", "runs/cv", data=data, out="results/ensemble_scores")
    bt("predict", "runs/cv", out_of_fold=True, out="results/out_of_fold")
    bt("predict", "exports/cv", data, out="results/exported_predictions")
    note("comparison", bt("compare", "runs/cv", "results/out_of_fold", data=data))


def masks() -> None:
    """The other raters' masks are the true ones of other cases."""
    data = write_boxes(SCANS)
    for shift in (1, 2):
        Path(f"rater{shift}").mkdir()
        for number in range(6):
            shutil.copy(SCANS / f"label/c{(number + 2 * shift) % 6}.nii.gz", f"rater{shift}/c{number}.nii.gz")
    bt("evaluate", "rater1", data=data, classes="left,right", out="results/scores")
    bt("evaluate", "rater1", data=data, regions=REGIONS, out="results/region_scores")
    bt("evaluate", "rater1", data=data, ignore_label=2, out="results/ignoring_scores")
    note("comparison", bt("compare", "rater1", "rater2", SCANS / "label", data=data))


def zoo_plan(root: Path, recipe: Any) -> None:
    """Plan a bundle as it is, and for the classes of its cases."""
    from bundle_trainer.errors import InputError

    bundle = Path(shutil.copytree(root, root.name))
    Path("cases.json").write_text(json.dumps([recipe.cases(Path.cwd() / f"case{at}", at) for at in range(3)]))
    options = {"data": "cases.json", "config": recipe.stages[0].configs, "pretrained": False, **FIXED}
    for name, classes in (("plain", None), ("classes", "auto")):
        try:
            bt("prepare", bundle, classes=classes, out=f"runs/{name}", **options)
        except InputError as error:
            print(f"  {name} is refused: {str(error).splitlines()[0][:150]}")
            note(name, "refused")


def of_zoo(zoo: Path) -> dict[str, Scenario]:
    from zoo_recipes import RECIPES

    return {f"zoo_{name}": partial(zoo_plan, zoo / "models" / name, recipe) for name, recipe in RECIPES.items()}


SCENARIOS: dict[str, Scenario] = {
    "nested": nested,
    "flat": flat,
    "classes": partial(adapted, {"values": (3, 7)}, classes="auto"),
    "label_map": partial(adapted, {"values": (4, 255)}, label_map="255=1,4=2", classes="left,right"),
    "regions": partial(adapted, {}, regions=REGIONS),
    "ignore_label": partial(adapted, {"ignored": 9}, ignore_label=9, classes="auto"),
    "channels": partial(adapted, TWO_CHANNELS, images=["t2", "flair"], classes="auto"),
    "slices": slices,
    "classifier": classifier,
    "own_findings": own_findings,
    "planned_3d": partial(planned_masks, {"values": (7, 300)}),
    "planned_2d": partial(planned_masks, {"shape": (16, 16, 6), "spacing": (1.0, 1.0, 8.0)}),
    "planned_regions": partial(planned_masks, TWO_CHANNELS, images=["t2", "flair"], regions=REGIONS),
    "planned_ignore_label": partial(planned_masks, {"ignored": 9}, ignore_label=9),
    "planned_classification": partial(planned_whole_images, ["kind"]),
    "planned_findings": partial(planned_whole_images, ["spot", "band"], blanks=True),
    "planned_measurement": partial(planned_whole_images, ["width_mm"], shape=(20, 16, 6)),
    "folds": folds,
    "masks": masks,
}


def checksum(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def read(file: Path) -> Any:
    """Return what counts of a file, or None if nothing does."""
    match file.suffix:
        case ".json" if file.name == "run.json":
            return {key: value for key, value in json.loads(file.read_text()).items() if key in OF_A_RUN}
        case ".json" if file.name != "examples.json":  # That one holds the report's pictures.
            return json.loads(file.read_text())
        case ".jsonl":
            return [json.loads(line) for line in file.read_text().splitlines()]
        case ".yaml":
            return yaml.safe_load(file.read_text())
        case ".csv":
            return list(csv.DictReader(file.read_text().splitlines()))
        case ".gz":
            image = nib.load(file)
            return {"voxels": checksum(np.asarray(image.dataobj)), "affine": str(image.affine.tolist())}
        case ".png":
            return checksum(np.asarray(Image.open(file)))
        case ".npy":
            return checksum(np.load(file))
        case ".pt":
            import torch

            tensors = torch.load(file, weights_only=True)
            return checksum(np.concatenate([each.double().flatten().numpy() for each in tensors.values()]))
    return None


def without_noise(value: Any, home: Path) -> Any:
    if isinstance(value, dict):
        return {without_noise(key, home): without_noise(each, home) for key, each in value.items() if key not in TIMES}
    if isinstance(value, list):
        return [without_noise(each, home) for each in value]
    if isinstance(value, str):
        text = re.sub(rf"{re.escape(str(home.parent))}/bt-\w+", "<temporary>", value.replace(str(home), "<home>"))
        return re.sub(r"\b20\d\d-\d\d-\d\d\b", "<date>", text)
    return value


def record_one(scenario: Scenario, target: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="pins-") as scratch:
        os.chdir(home := Path(scratch).resolve())
        os.environ["BT_CACHE_DIR"] = str(home / "cache")
        scenario()
        files = sorted({file for pattern in PINNED for file in Path().glob(pattern) if file.is_file()})
        pins = {str(file): content for file in files if (content := read(file)) is not None}
        target.write_text(json.dumps(without_noise(pins, home), indent=1))


def record(out: Path, source: Path, only: list[str], zoo: Path | None) -> int:
    if not (source / "bundle_trainer").is_dir():
        sys.exit(f"{source} holds no bundle_trainer. Give a checkout as --source.")
    if out.exists() and any(out.iterdir()):
        sys.exit(f"{out} is not empty. Remove it, or name another folder.")
    for name in [name for name in os.environ if name.startswith("BT_")]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT, PYTHONPATH=str(source))
    sys.path.insert(0, str(source))
    for module in ("monai.bundle", "torch._dynamo", "bundle_trainer.api"):  # Every optimizer imports the second.
        import_module(module)
    scenarios = SCENARIOS | (of_zoo(zoo) if zoo else {})
    if unknown := [name for name in only if name not in scenarios]:
        sys.exit(f"There is no scenario {unknown[0]}. Choose from {', '.join(scenarios)}.")
    print(f"Recording {Path(sys.modules['bundle_trainer'].__path__[0])}", flush=True)
    out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in only or scenarios:
        # A fork shares the imports, and keeps one scenario's state from the next.
        started, target = time.monotonic(), out / f"{name}.json"
        process = multiprocessing.get_context("fork").Process(target=partial(record_one, scenarios[name], target))
        process.start()
        process.join()
        if process.exitcode:
            failed = True
            target.write_text(json.dumps({"failed": True}))
        print(
            f"{name}: {'FAILED' if process.exitcode else 'recorded'} ({time.monotonic() - started:.0f} s)", flush=True
        )
    return int(failed)


def differences(a: Any, b: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The order of keys counts, since classes and metrics may go by it."""
    where = f"{path[0]}: {'.'.join(path[1:])}".removesuffix(": ") if path else ""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from differences(a.get(key, ...), b.get(key, ...), (*path, key))
        if [key for key in a if key in b] != [key for key in b if key in a]:
            yield f"{where}: the keys stand in another order"
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for place, pair in enumerate(zip(a, b, strict=True)):
            yield from differences(*pair, (*path, str(place)))
    elif repr(a) != repr(b):  # As text, NaN equals itself, and 1 is not True.
        texts = ["absent" if each is ... else json.dumps(each) for each in (a, b)]
        parting = next((at for at, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), 0)
        start = max(0, parting - 40)
        yield f"{where}: {' -> '.join('…' * bool(start) + text[start : start + 80] for text in texts)}"


def compare(a: Path, b: Path) -> int:
    """`b` may hold fewer scenarios than `a`, as after `--only`."""
    before, after = ({file.stem: json.loads(file.read_text()) for file in each.glob("*.json")} for each in (a, b))
    if not before.keys() & after.keys():
        sys.exit(f"{a} and {b} have no scenario in common. Give two folders that `record` wrote.")
    changed = 0
    for name in sorted(before.keys() & after.keys()):
        failures = [f"it failed in {folder}" for folder, pins in ((a, before), (b, after)) if "failed" in pins[name]]
        found = failures or list(differences(before[name], after[name]))
        changed += bool(found)
        for line in found[:MOST_SHOWN]:
            print(f"{name}: {line}")
        if len(found) > MOST_SHOWN:
            print(f"{name}: and {len(found) - MOST_SHOWN} more")
    print(f"{changed} of {len(before.keys() & after.keys())} scenarios differ.")
    if alone := before.keys() ^ after.keys():
        print(f"{len(alone)} more are in only one record, and were not compared.")
    return int(changed > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("out", type=Path, help="a new or empty folder")
    recording.add_argument("--source", type=Path, default=ROOT, help="the checkout to run; default: this one")
    recording.add_argument("--only", nargs="+", default=[], metavar="NAME", help="default: all scenarios")
    recording.add_argument("--zoo", type=Path, help="a checkout of the model zoo, whose bundles are only planned")
    comparing.add_argument("records", type=Path, nargs=2)
    given = parser.parse_args()
    if given.command == "compare":
        return compare(*given.records)
    return record(given.out.resolve(), given.source.resolve(), given.only, given.zoo and given.zoo.resolve())


if __name__ == "__main__":
    sys.exit(main())
