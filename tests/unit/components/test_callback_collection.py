from pathlib import Path

import pytest

from bundle_trainer import Callbacks
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.settings.callback_specs import Spec


def callback(name="Mine", **attributes):
    return type(name, (), {"on_epoch_end": lambda self, training: None} | attributes)()


def test_callbacks_run_by_order_then_registration_and_only_on_their_rank():
    late, a, b, early = callback("Late", order=5), callback("A"), callback("B", rank=1), callback("Early", order=-1)
    for rank, expected in ((0, [early, a, late]), (1, [early, a, b, late])):
        callbacks = Callbacks([late, a, b, early], rank)
        assert [each for each, _ in callbacks.calls["on_epoch_end"]] == expected
        assert not callbacks.calls["on_batch_end"]
    assert str(callbacks) == "on_epoch_end: Early, A, B (rank 1), Late"
    callbacks.remove(a)
    assert [each in callbacks for each in (a, b, type(b), "B", "on_batch_end")] == [False, True, True, True, False]


async def _later(self, training):
    pass


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (callback(on_bach_end=print), "on_bach_end is no hook. Did you mean on_batch_end"),
        (callback(on_batch_end=lambda self: None), "on_batch_end must be a plain method with one argument"),
        (callback(on_batch_end=_later), "on_batch_end must be a plain method"),
        (callback(on_batch_end=3), "on_batch_end must be a plain method"),
        (callback(order="first"), "`order` must be a number"),
        (callback(rank="0"), "`rank` must be"),
        (callback(state_dict=dict), "both state_dict and load_state_dict"),
        (type(callback()), r"Give an object of it: Mine\(\)"),
        (print, "it has no hook"),
        (7, "it has no hook"),
    ],
)
def test_a_wrong_callback_is_refused(wrong, message):
    with pytest.raises(InputError, match=message):
        Callbacks([wrong])


@pytest.mark.parametrize(
    ("typed", "source", "arguments"),
    [
        (" a.b:Log ", "a.b", {}),
        ("a.b.Log(every = 2,)", "a.b", {"every": 2}),
        ("/my (old) runs/a:b.py::Log()", "/my (old) runs/a:b.py", {}),
        ("a:Log(name=liver, on=true, rate=1e-3)", "a", {"name": "liver", "on": True, "rate": 0.001}),
        ("a:Log(text='b:C(d)', sizes=[1, (2, 3)])", "a", {"text": "b:C(d)", "sizes": [1, (2, 3)]}),
        ({"a:Log": {"file": Path("x")}}, "a", {"file": "x"}),
    ],
)
def test_a_callback_is_read_as_typed_and_survives_run_json(typed, source, arguments):
    settings = Settings.gather(callback=typed)
    assert Spec.read(settings.callback[0]) == Spec(source, "Log", arguments)
    assert Settings.model_validate(settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    "typed",
    ["a.py", "Log", "a.txt/b:Log", "a:Log(2)", "a:Log(a=1, a=2)", "a:Log(a=open('x'))", "a:Log(a=“b”)", "a:Log(a=1"],
)
def test_what_is_no_callback_is_refused(typed):
    with pytest.raises(InputError, match="--callback cannot be"):
        Settings.gather(callback=typed)


def test_arguments_in_a_settings_file_keep_their_types(tmp_path):
    (file := tmp_path / "café" / "run.yaml").parent.mkdir()
    arguments = "{a: 1e-4, b: '2', c: 010, d: off, e: true, f: [3, null], g: 1:30}"
    file.write_text(f"callback:\r\n- log.py:Log: {arguments}\r\n- a:Other\r\n", encoding="utf-8-sig")
    first, second = map(Spec.read, Settings.gather(file).callback)
    assert first.file == file.with_name("log.py")
    assert first.arguments == {"a": 1e-4, "b": "2", "c": "010", "d": "off", "e": True, "f": [3, None], "g": "1:30"}
    assert second == Spec("a", "Other")
