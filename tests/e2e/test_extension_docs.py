"""Every example of docs/extending.md, in the order of the page."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import nested_config, record, rows, weights, write_bundle
from two_heads import write_two_heads

from bundle_trainer import api  # With the API imported, `bt` does not restart its process.
from bundle_trainer.cli import app
from bundle_trainer.errors import InputError

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
CALLBACKS, STEPS = PAGE.read_text().split("\n## Several inputs and outputs\n")


@pytest.fixture(autouse=True)
def _files(tmp_path, scans):
    shutil.copytree(scans.parent, tmp_path, dirs_exist_ok=True)
    write_bundle(tmp_path / "my_bundle", nested_config())
    write_two_heads(tmp_path / "two_heads")


def follow(text):
    names = {"__name__": "example"}
    torch.manual_seed(0)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "sh":
            assert not app(shlex.split(code)[1:], standalone_mode=False), code
        else:
            exec(code, names)


def test_the_examples_of_callbacks(capfd):
    follow(CALLBACKS)
    assert [row["epochs_below"] for row in rows("runs/flag")] == [1, 2]
    assert (record("runs/file")["epochs_done"], record("runs/file")["stopped_by"]) == (1, "a low loss")
    for name in ("bundle", "averaged"):
        saved = torch.load(max(Path("runs", name, "checkpoints").iterdir()), weights_only=True)
        assert saved["callbacks"]["AverageWeights"]["updates"] == 8
    assert re.search(r"on_optimizer_step +AverageWeights\s.*on_epoch_end +GoodEnough\s", capfd.readouterr().out, re.S)
    assert not list(Path().rglob("__pycache__"))


def test_the_examples_of_steps(heard):
    follow(STEPS)
    assert weights("runs/flags/models/model.pt") == weights("runs/config/models/model.pt")
    assert weights("runs/flags/models/model.pt")["had_prior"]
    for name in ("flags", "config"):
        with pytest.raises(InputError, match="trained on the inputs image, prior"):
            api.evaluate(f"runs/{name}")
    api.export("runs/flags", "shipped", check=False, on_event=heard)
    assert "do not hold the run's --inputs and --outputs and --truth" in heard.text
    assert rows("runs/flags") == rows("runs/config")
    saved = torch.load(max(Path("runs/accumulated/checkpoints").iterdir()), weights_only=True)
    assert (saved["iteration"], saved["parts"]["trainer.optimizer"]["state"][0]["step"]) == (8, 4)
