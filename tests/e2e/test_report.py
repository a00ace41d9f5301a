import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import pytest
from support import nested_config, write_bundle, write_scans
from tuned import pretrain
from typer.main import get_command

import bundle_trainer
from bundle_trainer import api, report
from bundle_trainer.cli import app
from bundle_trainer.report import cases
from bundle_trainer.report.tables import Cell, fitted
from bundle_trainer.runs import Run
from bundle_trainer.runs.advice import level_since
from bundle_trainer.runs.record import Best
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


def test_an_evaluation_names_the_worst_and_the_flagged_cases(run, tmp_path, forked):
    copy, data = Run(shutil.copytree(run.folder, tmp_path / "copy")), write_scans(tmp_path / "other")
    odd = nibabel.load(file := data.with_name("case0_image.nii.gz"))
    nibabel.save(nibabel.Nifti1Image(odd.get_fdata()[::-1].copy(), odd.affine), file)
    output = forked("evaluate", copy.folder, "--data", data, "--out", copy.folder / "evaluations" / "x", code=0).output
    scores = copy.read("evaluations/x/scores.json")
    worst = min(scores["cases"], key=lambda row: row["dice"]["<b>ox"])["case"]
    assert f"Dice {scores['mean']['dice']:.3f} (95% CI" in output and f"Worst by Dice: {worst} (" in output
    assert "No GPU" not in output
    predictor = bundle_trainer.load(copy)
    flags = {row["case"]: predictor.predict(data.with_name(f"{row['case']}.nii.gz")).flags for row in scores["cases"]}
    assert scores["flags"] == {case: list(own) for case, own in flags.items() if own} != {}
    page = copy.report.read_text().split("Evaluation: x")[1]
    assert re.search(r'class="cases".*?<tbody>\s*<tr><th>([^ <]+)', page, re.S)[1] == worst
    assert "Dice, case by case" in page and "Size of &lt;b&gt;ox" in page
    assert f"Flagged as doubtful: {len(scores['flags'])} of" in page


def test_the_largest_error_of_a_measurement_is_the_worst():
    rows = [
        {"case": name, "truth": {"age": 5 * error}, "error": {"age": error}}
        for name, error in zip("abc", (1, -9, 4), strict=True)
    ]
    scores = {"task": "measurement", "classes": {"age": {}}, "cases": rows}
    assert list(cases.worst_cases(scores)) == ["Worst by absolute error: b (9.000), c (4.000), a (1.000)."]


def test_a_table_keeps_as_many_intervals_as_fit_a_terminal():
    table = [[Cell("Class"), Cell("Dice"), Cell("Surface Dice")], [Cell("liver"), *[Cell("0.9", "(0.8 to 1.0)")] * 2]]
    assert fitted(table, 80) == table
    assert [list(map(str, row)) for row in fitted(table, 34)] == [
        ["Class", "Dice", "Surface\nDice"],
        ["liver", "0.9 (0.8 to 1.0)", "0.9"],
    ]


def test_one_validation_is_no_curve(run):
    rows = [{"epoch": 1, "train_loss": 2.0}, {"epoch": 2, "train_loss": 1.0, "val_mean_dice": 0.5}]
    assert [chart.title for chart in report.charts.curves(rows, run.record.model_copy(update={"before": None}))] == [
        "train_loss"
    ]


@pytest.mark.parametrize(
    ("scores", "since"),
    [
        ({2: 0.5, 4: 0.899, 6: 0.9, 10: 0.901}, 4),
        ({2: 0.5, 4: 0.9, 10: 0.7}, 4),
        ({6: 0.9, 10: 0.9}, 6),
        ({2: 0.5, 5: 0.8, 8: 0.9, 10: 0.9}, None),
        ({10: 0.9}, None),
    ],
)
def test_a_level_score_is_told_from_one_that_has_risen_lately(run, scores, since):
    best = Best(epoch=max(scores, key=scores.get), metric="dice", value=max(scores.values()))
    record = run.record.model_copy(update={"best": best, "epochs_done": 10})
    assert level_since(record, [{"epoch": epoch, "dice": value} for epoch, value in scores.items()]) == since


def test_a_run_that_gains_nothing_is_not_advised_to_go_on(nested, scans, forked):
    output = forked(
        "train",
        nested,
        "--data",
        scans,
        "--epochs",
        "2",
        "--lr",
        "1e-12",
        "--set",
        "val_interval=1",
        "--set",
        "network_def#norm=instance",
        code=0,
    ).output
    assert "hardly improved since epoch 1" in output and "train longer" not in output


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
    table, document, page, described = (
        subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
        for words in (["runs"], ["runs", "--json"], ["report", "runs/a"], ["inspect", str(run.record.bundle)])
    )
    assert re.search(rf"b +finished .* {run.record.best.value:.4f} +2/2", table.stdout)
    assert "b: --lr 0.5" in table.stdout and "The score is val_mean_dice." in table.stdout
    assert max(map(len, table.stdout.splitlines())) <= 80
    assert "damaged" in table.stderr
    assert [row["options"] for row in json.loads(document.stdout)] == [{}, {"lr": ["--lr", "0.5"]}]
    assert page.stdout.strip().endswith("runs/a/report.html")
    assert re.search("Network +UNet", described.stdout)


def test_scores_of_other_validation_cases_are_marked_as_not_comparable(run, forked):
    for name in ("a", "b"):
        shutil.copytree(run.folder, Path("runs", name))
    split = json.loads(Path("runs/b/split.json").read_text())
    Path("runs/b/split.json").write_text(json.dumps(split | {"val": split["train"][:2]}))
    output = forked("runs", code=0).output
    assert re.search(r"a .*\(1\).*\n *b .*\(2\)", output) and "not comparable" in output
