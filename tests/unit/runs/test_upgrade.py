import json

import pytest
from stored_runs import SCANS, unpack
from support import record

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.events import listening
from bundle_trainer.runs import Run, upgrade
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.record import FORMAT

LATER = {"bundle_trainer": "99.0.0"}
COMMANDS = {
    "report": api.report,
    "resume": api.resume,
    "evaluate": api.evaluate,
    "predict": lambda run: api.predict(run, run.parent / "scans" / "case0_image.nii.gz", out="masks"),
    "export": lambda run: api.export(run, "exported", check=False),
}


def stored(name, tmp_path):
    home = unpack(name, tmp_path / "stored")
    SCANS[name](home / "scans")
    return home / "run"


@pytest.fixture
def run(tmp_path):
    return stored("format1_steps", tmp_path)


def edit(file, **changes):
    """Change a JSON file's values. A dictionary is added to the one that is there."""
    content = json.loads(file.read_text())
    for name, value in changes.items():
        content[name] = content.get(name, {}) | value if isinstance(value, dict) else value
    file.write_text(json.dumps(content))


def test_every_earlier_format_has_a_step():
    assert sorted(upgrade.STEPS) == list(range(1, FORMAT))


def test_steps_apply_in_order_from_the_stored_format(monkeypatch):
    steps = {1: lambda old: old | {"size": old["size"] + 1}, 2: lambda old: old | {"size": old["size"] * 10}}
    monkeypatch.setattr(upgrade, "STEPS", steps)
    monkeypatch.setattr(upgrade, "FORMAT", 3)
    assert upgrade.upgrade({"format": 1, "size": 1}) == {"format": 3, "size": 20}
    assert upgrade.upgrade({"format": 2, "size": 1}) == {"format": 3, "size": 10}


def test_unknown_keys_are_read_past_and_survive_an_update(run):
    edit(run / "run.json", notes={"by": "me"}, settings={"mixup": 0.2}, ids={"teacher": "net"}, compute={"tpus": 0})
    written = (run / "run.json").read_bytes()
    opened = Run.open(run)
    assert opened.record.settings.substeps == 2
    assert (run / "run.json").read_bytes() == written

    opened.update(error="full", settings=opened.record.settings.replace(substeps=3))
    now = record(run)
    assert (now["error"], now["settings"]["substeps"]) == ("full", 3)
    assert (now["notes"], now["settings"]["mixup"]) == ({"by": "me"}, 0.2)
    assert (now["ids"]["teacher"], now["compute"]["tpus"]) == ("net", 0)


def test_an_update_can_remove_an_entry_of_a_known_key(run):
    Run(run).update(seconds={"data": 1.0})
    assert record(run)["seconds"] == {"data": 1.0}


@pytest.mark.parametrize("command", [*COMMANDS.values(), api.runs], ids=[*COMMANDS, "runs"])
def test_every_command_works_with_a_later_versions_keys_and_names_them(run, heard, command):
    edit(run / "run.json", versions=LATER, settings={"mixup": None})
    with listening(heard):
        assert command(run)
    assert heard.text.count("was written by a later version of `bt`, 99.0.0") == 1
    assert "ignores: settings.mixup" in heard.text


def test_a_resume_needs_force_to_do_without_an_unknown_setting(run, heard):
    edit(run / "run.json", settings={"mixup": 0.2})
    with pytest.raises(InputError, match=r"without its settings mixup=0\.2\. Upgrade `bt`, or pass --force"):
        api.resume(run)
    assert api.resume(run, force=True, on_event=heard).status == "finished"
    assert "ignores: settings.mixup" in heard.text
    assert record(run)["settings"]["mixup"] == 0.2


@pytest.mark.parametrize("changes", [{"format": FORMAT + 1}, {"versions": LATER, "status": "paused"}])
def test_a_later_run_that_cannot_be_read_is_not_called_damaged(run, heard, changes):
    edit(run / "run.json", **changes)
    for command in COMMANDS.values():
        with pytest.raises(InputError, match=r"a later version of `bt`.*Upgrade `bt`"):
            command(run)
    with listening(heard):
        assert api.runs(run) == []
    assert "a later version of `bt`" in heard.text and "damaged" not in heard.text


@pytest.mark.parametrize("changes", [{"status": "paused"}, {"format": 0}, {"format": "one"}, {"settings": None}])
def test_a_wrong_value_from_this_version_is_damage(run, changes):
    edit(run / "run.json", **changes)
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        api.report(run)


def test_a_cross_validation_of_a_later_format_is_named_as_such(tmp_path, heard):
    folds = stored("format1_folds", tmp_path)
    edit(folds / "folds.json", format=FORMAT + 1)
    for command in (CrossValidation.find, *(COMMANDS[name] for name in COMMANDS if name != "resume")):
        with pytest.raises(InputError, match="from a later version of `bt`"):
            command(folds)
    with listening(heard):
        api.runs(folds)
    assert "from a later version of `bt`" in heard.text


def test_resuming_a_cross_validation_keeps_the_unknown_keys_of_its_summary(tmp_path):
    folds = stored("format1_folds", tmp_path)
    edit(folds / "folds.json", median=0.5)
    api.resume(folds)
    summary = json.loads((folds / "folds.json").read_text())
    assert (summary["status"], summary["median"]) == ("finished", 0.5)
