import json
import re
from pathlib import Path

import pytest
from typer.main import get_group
from typer.testing import CliRunner

from bundle_trainer.cli import app
from bundle_trainer.settings import Settings

# The flags of version 0.1.0. `=` takes a value, and `=...` may repeat.
RELEASED = {
    "train": """
        --data=... --epochs= --batch-size= --lr= --gpus= --weights= --val-split= --time-limit= --out= --dry-run
        --val-data=... --fold= --folds= --group-by= --limit= --images=... --labels= --label-map= --align-labels
        --check --no-check --config=... --set=... --id=... --settings= --classes= --channels= --freeze=...
        --freeze-epochs= --pretrained --no-pretrained --min-weights-match= --callback=... --clip-grad= --ema=
        --accumulate= --substeps= --inputs= --outputs= --truth= --device= --procs= --speed= --workers= --seed=
        --deterministic --no-deterministic --amp --no-amp --amp-dtype= --channels-last --no-channels-last
        --non-blocking --no-non-blocking --max-iterations= --patience= --min-metric= --nodes= --node-rank=
        --rendezvous= --rank-timeout= --slurm --plan-only --checkpoint-every= --tracking= --tracking-uri=
        --experiment= --run-name= --boundary-loss= --allow-pickle --per-slice --json
    """,
    "resume": """
        --epochs= --time-limit= --gpus= --batch-size= --force --device= --procs= --workers= --amp --no-amp
        --amp-dtype= --max-iterations= --patience= --min-metric= --nodes= --node-rank= --rendezvous= --rank-timeout=
        --checkpoint-every= --json
    """,
    "check": """
        --data=... --val-split= --val-data=... --fold= --folds= --group-by= --limit= --images=... --labels=
        --label-map= --align-labels --classes= --channels= --seed= --config=... --set=... --id=... --settings= --json
    """,
    "inspect": "--config=... --set=... --id=... --json",
    "cache": "--clear --json",
    "env": "--json",
    "evaluate": """
        --data=... --out= --mirror --tolerance= --group-by= --per-slice --images=... --labels= --label-map=
        --align-labels --check --no-check --weights= --config=... --set=... --device= --json
    """,
    "predict": "--out= --mirror --overwrite --weights= --config=... --set=... --device= --callback=... --json",
    "export": "--version= --torchscript --onnx --json",
    "report": "--json",
    "runs": "--json",
}
COMMANDS = get_group(app).commands


def flags_of(command):
    options = [each for each in COMMANDS[command].params if each.param_type_name == "option"]
    return {
        name + ("" if each.is_flag else "=..." if each.multiple else "=")
        for each in options
        for name in (*each.opts, *each.secondary_opts)
    }


@pytest.mark.parametrize("command", RELEASED)
def test_every_released_flag_keeps_its_form(command):
    flags = flags_of(command)
    may_now_repeat = {name.removesuffix("...") for name in flags}
    assert set(RELEASED[command].split()) <= flags | may_now_repeat


def test_every_released_setting_keeps_its_name_in_run_json():
    names = {word.rstrip("=.")[2:].removeprefix("no-").replace("-", "_") for word in RELEASED["train"].split()}
    assert names - set(Settings().model_dump()) == {"dry_run", "plan_only", "settings", "json"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_flag_and_no_python_type(command):
    text = CliRunner().invoke(app, [command, "--help"]).stdout
    assert {name.rstrip("=.") for name in flags_of(command)} <= set(text.split())
    assert not re.search(r"<(bool|str|int|float|list)|TEXT|None", text)


def test_the_ten_most_used_options_come_first():
    text = CliRunner().invoke(app, ["train", "--help"]).stdout
    first = "data epochs batch-size lr gpus weights val-split time-limit out dry-run"
    assert re.findall(r"^  --([\w-]+)", text, re.MULTILINE)[:10] == first.split()


def test_only_what_is_typed_overrides_a_settings_file(forked, nested, scans):
    Path("run.yaml").write_text(f"data: {scans}\nepochs: 7\namp: true\nper-slice: true\nlr: 0.5\n")
    words = ["train", str(nested), "--settings", "run.yaml", "--no-amp", "--lr", "0.25", "--dry-run", "--json"]
    settings = json.loads(forked(*words, code=0).stdout)["settings"]
    assert [settings[name] for name in ("epochs", "amp", "per_slice", "lr")] == [7, False, True, 0.25]
