"""Each command has its own options and refuses the others, on the command line and in Python alike."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_group

from bundle_trainer import api
from bundle_trainer.cli import app
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.settings.commands import SETTINGS_OF
from bundle_trainer.settings.groups import FLAGS

COMMANDS = get_group(app).commands
COMMAND_OF = {
    **dict.fromkeys(("plan", "prepare", "prepare_folds", "cross_validate"), "train"),
    **{"prepare_sweep": "sweep", "resume_sweep": "resume"},
}
PARAMETERS = {name: inspect.signature(getattr(api, name)).parameters for name in api.__all__}
# Python itself refuses an unknown option of any other function.
WITH_OPTIONS = [name for name in api.__all__ if "options" in PARAMETERS[name]]


def call(function, **options):
    """Give each required argument a word, which is never looked at if an option is refused."""
    required = [each for each in PARAMETERS[function].values() if each.default is each.empty]
    named = {each.name: "auto" for each in required if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    return getattr(api, function)(**named, **options)


def test_each_command_is_a_function():
    assert set(COMMANDS) <= set(api.__all__)


@pytest.mark.parametrize("command", sorted(SETTINGS_OF.keys() & COMMANDS.keys()))
def test_each_flag_is_a_keyword_of_the_function(command):
    flags = {each.name for each in COMMANDS[command].params if each.param_type_name == "option"}
    assert set(SETTINGS_OF[command]) <= flags
    assert flags - {"json", "dry_run", "plan_only", "no_check"} <= {*SETTINGS_OF[command], *PARAMETERS[command]}


@pytest.mark.parametrize("function", WITH_OPTIONS)
def test_the_options_of_other_commands_are_refused(function):
    own = {*SETTINGS_OF[COMMAND_OF.get(function, function)], *PARAMETERS[function]}
    own |= {"callback"} if function == "resume" else set()
    for name in {*FLAGS, "epoch"} - own:
        with pytest.raises(InputError, match=f"has no option {name}|cannot change --{name.replace('_', '-')}"):
            call(function, **{name: "1"})
    assert not list(Path().iterdir())


@pytest.mark.parametrize("function", ["check", "new", "sweep", "prepare_sweep"])
def test_they_are_refused_in_a_settings_object_too(function):
    with pytest.raises(InputError, match=r"has no option .*nodes"):
        call(function, settings=Settings(nodes=2, slurm=True))


def test_the_environment_is_no_option_of_another_command(scans, monkeypatch):
    monkeypatch.setenv("BT_DETERMINISTIC", "1")
    assert not api.check(None, Settings.gather(data=scans)).errors


def test_the_settings_file_of_a_training_also_serves_to_check_and_to_plan_a_bundle(scans, heard):
    Path("run.yaml").write_text(f"data: {scans}\nval_split: 0.5\nepochs: 7\nlr: 0.5\n")
    assert api.check(None, "run.yaml", on_event=heard).profile.val == 5
    api.new("auto", "b", "run.yaml", gpu_memory="8G", on_event=heard)
    assert heard.text.count("run.yaml also holds options that are for `bt train`: epochs, lr.") == 2


def test_options_that_have_nothing_to_work_on_are_named(nested, scans, heard):
    api.check(data=scans, set={"epochs": 1}, channels="auto", on_event=heard)
    assert "No bundle is named, so the check leaves out --set and --channels." in heard.text
    for name, value in {"images": "*_t2.nii", "labels": "*_seg.nii", "skip_bad": True}.items():
        with pytest.raises(InputError, match="works on the cases of --data"):
            api.plan(nested, **{name: value})
    with pytest.raises(InputError, match="--seed is for `bt new auto`"):
        api.new("seg3d", "b", seed=0)


@pytest.mark.parametrize("command", ["check", "new", "inspect"])
def test_a_command_looks_at_each_of_its_own_options(command, nested, scans, monkeypatch):
    read = set()

    def noting(settings, name):
        # Validation reads everything.
        if not sys._getframe(1).f_globals["__name__"].startswith(("bundle_trainer.settings", "pydantic")):
            read.add(name)
        return object.__getattribute__(settings, name)

    monkeypatch.setattr(Settings, "__getattribute__", noting)
    if command == "inspect":
        api.inspect(nested)
    elif command == "check":
        api.check(nested, data=scans)
    else:
        faulty = Path("cases.csv")
        rows = (f"{scans.parent}/case{n}_image.nii.gz,{scans.parent}/case{n}_label.nii.gz" for n in range(10))
        faulty.write_text("\n".join(["image,label", *rows, "absent.nii.gz,absent_label.nii.gz"]))
        api.new("auto", "b", data=faulty, check=False, gpu_memory="8G")
    assert set(SETTINGS_OF[command]) - read == set()


@pytest.mark.parametrize("words", [["--help"], ["runs", "."], ["report", "run"]])
def test_looking_at_runs_imports_no_torch(words, nested, scans):
    api.prepare(nested, data=scans, out="run")
    command = [sys.executable, "-X", "importtime", "-m", "bundle_trainer", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "monai"}
