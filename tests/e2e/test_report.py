import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import nested_config, write_bundle, write_scans
from tuned import pretrain
from typer.main import get_command

from bundle_trainer import api, report
from bundle_trainer.cli import app
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings
from bundle_trainer.settings.groups import FLAGS


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    data = write_scans(folder / "my scans", name='<script>"{}')
    pretrain(bundle := write_bundle(folder / "bundle", nested_config()))
    options = {"freeze": ["model.0", "model.1.*"], "classes": "<b>ox", "label_map": "7=1", "amp": False, "epochs": 2}
    options |= {"time_limit": "1h", "set": {"val_interval": "1"}, "val_split": 0.3}
    return api.train(bundle, data=data, out=folder / "runs" / "first", **options)


def test_a_run_ends_with_one_page_that_holds_all_and_escapes_names(run):
    page = run.report.read_text()
    assert not re.search(r"<script|<b>ox|<link|https?:", page)
    assert "&lt;script&gt;" in page
    assert page.count('src="data:image/png;base64,iVBOR') == 3
    assert page.count("<polyline") == 2
    for text in (
        f"{run.record.before:.3f}",
        f"{run.record.best.value:.3f}",
        "Dice before",
        "Training steps",
        "--label-map maps 7",
    ):
        assert text in page


def test_the_command_repeats_the_settings(run):
    _, _, *words = shlex.split(report.command_of(run.record))
    context = get_command(app).commands["train"].make_context("train", words)
    options = {name: value for name, value in context.params.items() if name in FLAGS and value not in (None, (), [])}
    assert Settings.gather(**options, out=run.folder) == run.record.settings


def test_an_evaluation_shows_until_training_replaces_its_weights(run, tmp_path):
    copy = Run(shutil.copytree(run.folder, tmp_path / "copy"))
    api.evaluate(copy)
    assert "HD95 (mm)" in copy.report.read_text()
    copy.update(best=copy.record.best.model_copy(update={"epoch": 9}))
    assert "HD95" not in api.report(copy).read_text()


def test_a_planned_run_has_a_report(nested, scans):
    assert "Planned" in api.report(api.prepare(nested, data=scans)).read_text()


def test_a_failing_report_does_not_fail_the_run(nested, scans, monkeypatch, heard):
    monkeypatch.setattr(report.charts, "curves", lambda *_: 1 / 0)
    assert api.train(nested, data=scans, max_iterations=1, on_event=heard).status == "finished"
    assert "The report was not written" in heard.text


def test_runs_are_compared_by_what_differs_without_importing_torch(run, tmp_path):
    for name in ("a", "b", "damaged"):
        shutil.copytree(run.folder, tmp_path / "runs" / name)
    Run(tmp_path / "runs" / "b").update(settings=run.record.settings.replace(lr=0.5))
    (tmp_path / "runs" / "damaged" / "run.json").write_text("{")
    code = "import sys; sys.modules.update(torch=None, matplotlib=None); from bundle_trainer.cli import main; main()"
    table, document, page = (
        subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
        for words in (["runs"], ["runs", "--json"], ["report", "runs/a"])
    )
    assert re.search(rf"b +finished .* {run.record.best.value:.4f} +2/2", table.stdout)
    assert "b: --lr 0.5" in table.stdout and "The score is val_mean_dice." in table.stdout
    assert max(map(len, table.stdout.splitlines())) <= 80
    assert "damaged" in table.stderr
    assert [row["options"] for row in json.loads(document.stdout)] == [{}, {"lr": ["--lr", "0.5"]}]
    assert page.stdout.strip().endswith("runs/a/report.html")


def test_scores_of_other_validation_cases_are_marked_as_not_comparable(run, forked):
    for name in ("a", "b"):
        shutil.copytree(run.folder, Path("runs", name))
    split = json.loads(Path("runs/b/split.json").read_text())
    Path("runs/b/split.json").write_text(json.dumps(split | {"val": split["train"][:2]}))
    output = forked("runs", code=0).output
    assert re.search(r"a .*\(1\).*\n *b .*\(2\)", output) and "not comparable" in output
