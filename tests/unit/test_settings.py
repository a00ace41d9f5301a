import pytest

from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


@pytest.mark.parametrize(("text", "value"), [("0", False), ("false", False), ("1", True), ("True", True), ("", None)])
def test_the_environment_stands_in_for_a_flag(monkeypatch, text, value):
    monkeypatch.setenv("BT_DETERMINISTIC", text)
    monkeypatch.setenv("BT_SEED", "0")
    assert (Settings.gather().deterministic, Settings.gather().seed) == (value, 0)
    assert Settings.gather(deterministic=False, seed=5).seed == 5


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("BT_SEED", "many")
    with pytest.raises(InputError, match="BT_SEED cannot be 'many'"):
        Settings.gather()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_write_it_and_flags_win(tmp_path, encoding):
    file = tmp_path / "café" / "run.yaml"
    file.parent.mkdir()
    text = "lr: 1e-4\r\nbatch-size: 4\r\nspeed: off\r\ngpus: 0,1\r\n"
    text += "data: é.json\r\nseed: 010\r\nset:\r\n  a: 1\r\n  b: 2\r\n"
    file.write_bytes(text.encode(encoding))
    settings = Settings.gather(file, batch_size="8", set=["b=3"])
    assert (settings.lr, settings.batch_size, settings.speed, settings.gpus, settings.seed) == (
        1e-4,
        8,
        "off",
        (0, 1),
        10,
    )
    assert settings.data == (file.parent / "é.json",)
    assert settings.set == {"a": "1", "b": "3"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean epochs"),
        ("lr: 1\nlr: 2", "twice"),
        ("- a", "option: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_faulty_file_names_the_fault(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Settings.gather("run.yaml")


def test_all_faults_are_reported_together():
    with pytest.raises(InputError, match=r"--epochs(.|\n)*--lr(.|\n)*--gpus(.|\n)*--time-limit"):
        Settings.gather(epochs="0", lr="nan", gpus="0,0", time_limit="5")


@pytest.mark.parametrize(("given", "value"), [("-1", "bundle"), ("bundle", "bundle"), ("0", 0), ("0.3", 0.3)])
def test_every_form_of_val_split(given, value):
    assert Settings.gather(val_split=given).val_split == value


@pytest.mark.parametrize(
    "options",
    [
        {"val_split": "1"},
        {"val_split": "20%"},
        {"weights": "w.pt", "pretrained": False},
        {"gpus": "0", "device": "cpu"},
        {"procs": 2, "gpus": "0"},
        {"nodes": 2},
        {"experiment": "x"},
        {"set": ["no equals sign"]},
    ],
)
def test_what_cannot_be_honoured_is_refused(options):
    with pytest.raises(InputError):
        Settings.gather(**options)


def test_settings_survive_the_trip_through_run_json():
    settings = Settings.gather(data="a", gpus="1,0", time_limit="1h30m", label_map="255=1", set=["a=[1]"], val_split=-1)
    assert settings.time_limit == 5400
    assert Settings.model_validate(settings.model_dump(mode="json")) == settings
