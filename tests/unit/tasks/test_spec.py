"""A planned bundle states what would otherwise be guessed, and no package but `tasks` asks which task it has."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scan_files import save
from whole_image_files import write_table

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.statement import KEY
from bundle_trainer.model import stored_model
from bundle_trainer.tasks import TASKS
from bundle_trainer.tasks.guess import decide_task
from bundle_trainer.tasks.spec import spec_of


def write_masks(channels=("ct",)):
    random, cases = np.random.default_rng(0), []
    for number in range(4):
        mask = np.zeros((16, 16, 12), np.uint8)
        mask[2:8, 3:12, 2:9], mask[9:14, 3:12, 2:9] = 1, 2
        cases.append({"image": [f"c{number}_{name}.nii.gz" for name in channels], "label": f"c{number}_seg.nii.gz"})
        save(Path("scans", cases[-1]["label"]), mask, np.eye(4))
        for name, file in zip(channels, cases[-1]["image"], strict=True):
            image = 500.0 * mask + random.normal(-1000 if name == "ct" else 300, 20, mask.shape)
            save(Path("scans", file), image.astype(np.float32), np.eye(4))
    Path("scans/dataset.json").write_text(json.dumps({"training": cases}))
    return "scans/dataset.json"


def stated_and_guessed(folder):
    bundle = Bundle.read(folder)
    silent = replace(bundle, metadata={key: value for key, value in bundle.metadata.items() if key != KEY})
    return [spec_of(each, decide_task(each)) for each in (bundle, silent)]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("segmentation", {}),
        ("segmentation", {"regions": "whole=1+2,core=2"}),
        ("classification", {"labels": "kind"}),
        ("findings", {"labels": ["spot", "band"]}),
        ("measurement", {"labels": "width_mm"}),
    ],
)
def test_the_stated_and_the_guessed_spec_agree(task, options):
    data = write_masks() if task == "segmentation" else write_table("scans", count=16)
    stated, guessed = stated_and_guessed(api.new("auto", "planned", data=data, **options))
    assert stated.task.name == task and stated.roles and not guessed.roles
    assert replace(stated, roles={}, expected=replace(stated.expected, takes_unlabelled=False)) == guessed


def test_only_the_statement_tells_what_a_planned_script_does_and_a_stored_run_gets_one():
    run = api.prepare(data=write_masks(("ct", "flair")), epochs=1, out="run")
    stated, guessed = stated_and_guessed(run.record.bundle)
    assert (stated.expected.channels, stated.expected.scales_each_image) == (2, True)
    assert guessed.expected.channels is None
    content = json.loads(run.model_file.read_text())
    del content["metadata"][KEY], content["image_format"]
    run.model_file.write_text(json.dumps(content))
    stored = stored_model(run)
    assert (stored.spec.expected, stored.image_format) == (replace(stated.expected, takes_unlabelled=False), ".nii.gz")


def test_no_other_package_asks_which_task_it_has():
    """The planner makes a bundle for a task, so it names one. A setting's value is what the user typed."""
    package, classes = Path(bundle_trainer.__file__).parent, {kind.__name__ for kind in TASKS.values()} - {"Task"}
    asked = []
    for file in package.rglob("*.py"):
        if file.relative_to(package).parts[0] in ("tasks", "autoconfig"):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            text = ast.unparse(node) if isinstance(node, ast.Compare) else ""
            compares_name = re.search(r"""task\.name|\[.task.\]""", text) and any(repr(name) in text for name in TASKS)
            if compares_name or (isinstance(node, ast.Name) and node.id in classes):
                asked.append(f"{file}:{node.lineno}")
    assert not asked
