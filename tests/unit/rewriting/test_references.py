import json

import pytest
from monai.bundle import ConfigParser, ReferenceResolver
from support import nested_config, write_bundle

from bundle_trainer import api
from bundle_trainer.errors import InputError

DISABLED = {"_target_": "StatsHandler", "_disabled_": True, "name": "@absent"}


def with_handler(folder, handler):
    config = nested_config()
    config["train"]["handlers"].append(handler)
    return write_bundle(folder / "b", config)


@pytest.mark.parametrize("moved", ["network_def", "optimizer", "loss", "val_interval", "train"])
def test_a_forgotten_config_file_is_named(tmp_path, moved):
    config = nested_config()
    common = {moved: config.pop(moved)}
    bundle = write_bundle(tmp_path / "b", config)
    (bundle / "configs" / "common.json").write_text(json.dumps(common))
    (bundle / "configs" / "unrelated.json").write_text('{"other": 1}')
    told = (
        rf"(?s)`{moved}[#\w]*` is not defined, but `.+` refers.*in common.json\..*--config common.json --config train"
    )
    with pytest.raises(InputError, match=told):
        api.plan(bundle, config="train.json", lr=0.1)
    assert api.plan(bundle, config=["common.json", "train.json"]).record.epochs == 2


def test_a_misspelt_reference_gets_the_nearest_id_and_no_file(nested):
    with pytest.raises(InputError, match=r"`train#trainer#loss_function` refers to it. Did you mean loss") as refusal:
        api.plan(nested, set={"train#trainer#loss_function": "@los"})
    assert "defined in" not in str(refusal.value)
    assert "`los` is not defined" in api.inspect(nested, set={"train#trainer#loss_function": "@los"}).obstacle


def test_what_the_run_never_builds_may_lead_nowhere(tmp_path, scans):
    config = nested_config() | {"unused": "@absent", "pairs": "@absent", "epochs": "$@_meta_#version and 2"}
    bundle = write_bundle(tmp_path / "b", config)
    (bundle / "configs" / "metadata.json").write_text('{"version": "1.0"}')
    assert api.plan(bundle, data=scans).split.train
    with pytest.raises(InputError, match="`absent` is not defined, but `pairs`"):
        api.plan(bundle)


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("handler", ["@absent", "$@absent + 1", "$'a@absent.org'", "ask @absent", DISABLED], ids=str)
def test_a_plan_is_refused_just_when_monai_would_fail(tmp_path, monkeypatch, recwarn, handler, allowed):
    monkeypatch.setattr(ReferenceResolver, "allow_missing_reference", allowed)
    bundle = with_handler(tmp_path, handler)
    try:
        ConfigParser({"handler": handler}).get_parsed_content("handler")
    except (ValueError, SyntaxError):
        with pytest.raises(InputError, match="`absent` is not defined"):
            api.plan(bundle)
    else:
        warned = any("`absent`" in text for text in api.plan(bundle).warnings)
        assert warned == (handler != "ask @absent")
