"""Bundles that restore their network, optimizer, schedule and trainer by themselves."""

import numpy as np
import pytest
import torch
from monai.networks.nets import UNet
from support import last_weights, nested_config, network, overlay, rows, write_bundle

from bundle_trainer import api

SCRIPTS = """
import numpy as np
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint
from monai.handlers import CheckpointLoader

class Restore:
    def __init__(self, path, parts, event="STARTED"):
        self.path, self.parts, self.event = path, parts, event
    def attach(self, engine):
        engine.add_event_handler(Events[self.event], self.load) if self.event else self.load(engine)
    def load(self, engine):
        Checkpoint.load_objects({**self.parts, "trainer": engine}, self.path)

class ByHand(Restore):
    def load(self, engine):
        saved = torch.load(self.path)
        for name, tensor in self.parts["model"].state_dict().items():
            tensor.copy_(saved["model"][name])
        self.parts["opt"].param_groups[0]["lr"] = saved["opt"]["param_groups"][0]["lr"]
        engine.state.epoch = 8

def train(trainer, path, parts):
    CheckpointLoader(path, {**parts, "trainer": trainer}).attach(trainer)
    trainer.run()

def load_arrays(network, path):
    network.load_state_dict({name: torch.as_tensor(array) for name, array in np.load(path).items()})

def initialise(network):
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
"""
PARTS = {"model": "@network", "opt": "@optimizer", "schedule": "@lr_scheduler"}
LOAD_ALL = "ignite.handlers.Checkpoint.load_objects({**@parts, 'trainer': @train#trainer}, @file)"
WAYS = {
    "a handler": {"handler": {"_target_": "scripts.Restore"}},
    "a handler, as it is attached": {"handler": {"_target_": "scripts.Restore", "event": None}},
    "a handler, by hand": {"handler": {"_target_": "scripts.ByHand"}},
    "MONAI's loader": {
        "first": [
            "$monai.handlers.CheckpointLoader(@file, {**@parts, 'trainer': @train#trainer}).attach(@train#trainer)"
        ]
    },
    "MONAI's loader, from a script": {"run": ["$scripts.train(@train#trainer, @file, @parts)"]},
    "a statement": {"first": [f"${LOAD_ALL}"]},
    "the statement that runs": {"run": [f"$[{LOAD_ALL}, @train#trainer.run()]"]},
    "a statement for each": {
        "first": [
            "$@network.load_state_dict(@saved['model'])",
            "$@optimizer.load_state_dict(@saved['opt'])",
            "$@lr_scheduler.load_state_dict(@saved['schedule'])",
            "$@train#trainer.load_state_dict(@saved['trainer'])",
        ]
    },
}


def new_network():
    return UNet(**{key: value for key, value in network().items() if key != "_target_"})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a checkpoint after 8 epochs of 10, and with other weights."""
    folder, model = tmp_path_factory.mktemp("files"), new_network()
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for _ in range(8):
        model(torch.rand(2, 1, 8, 8, 8)).square().mean().backward()
        optimizer.step()
        schedule.step()
    state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "schedule": schedule.state_dict()}
    torch.save(state | {"trainer": {"iteration": 56, "epoch_length": 7, "max_epochs": 10}}, folder / "epoch8.pt")
    torch.save(new_network().state_dict(), folder / "other.pt")
    np.savez(folder / "arrays.npz", **model.state_dict())
    return folder


def restoring(root, files, handler=None, first=(), run=("$@train#trainer.run()",), **options):
    config = nested_config() | {"file": str(files / "epoch8.pt"), "saved": "$torch.load(@file)", "parts": PARTS}
    config |= {"imports": [*config["imports"], "$import ignite"], "run": [*first, *run]}
    if handler:
        config["train"]["handlers"].append({"path": "@file", "parts": "@parts"} | handler)
    return write_bundle(root, config, scripts=SCRIPTS, **options)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, scans, files):
    """Return the rows of a bundle that restores nothing, and is given its weights by `bt`."""
    root, known = tmp_path_factory.mktemp("plain"), {}
    bundle = write_bundle(root / "bundle", nested_config())

    def of(name):
        if name not in known:
            known[name] = rows(
                api.train(bundle, data=scans, weights=name and files / name, out=root / f"{name}").folder
            )
        return known[name]

    return of


@pytest.mark.parametrize("way", WAYS)
def test_a_restoring_bundle_trains_every_epoch_afresh_from_its_weights(way, files, scans, tmp_path, heard, expected):
    bundle = restoring(tmp_path / "b", files, **WAYS[way])
    (bundle / "models").mkdir()
    (bundle / "models" / "model.pt").write_bytes((files / "other.pt").read_bytes())
    run = api.train(bundle, data=scans, epochs=2, id={"trainer": "train#trainer"}, on_event=heard)
    assert rows(run.folder) == expected("epoch8.pt") and len(run.metrics) == 2
    total, weights = len(new_network().state_dict()), run.record.weights
    assert (weights.source, weights.loaded) == (files / "epoch8.pt", total) and run.record.before is not None
    assert f"loaded {total} of {total} tensors from {files / 'epoch8.pt'}" in heard.text
    assert heard.text.count("Weights:") == 1 and "starts at epoch 1" in heard.text


@pytest.mark.parametrize("way", ["a handler", "a handler, by hand", "MONAI's loader", "a statement for each"])
def test_the_users_weights_win_over_what_the_bundle_restores(way, files, scans, tmp_path, expected):
    bundle = restoring(tmp_path / "b", files, **WAYS[way])
    given = api.train(bundle, data=scans, weights=files / "other.pt")
    assert rows(given.folder) == expected("other.pt") and given.record.weights.source == files / "other.pt"
    scratch = api.train(bundle, data=scans, pretrained=False)
    assert rows(scratch.folder) == expected(None) and not scratch.record.weights.loaded


@pytest.mark.parametrize("way", ["a handler", "a statement"])
def test_a_restoring_bundle_resumes_from_the_runs_own_checkpoint(way, files, scans, tmp_path, heard, nested):
    plain = api.resume(api.train(nested, data=scans, weights=files / "epoch8.pt"), epochs=3)
    run = api.train(restoring(tmp_path / "b", files, **WAYS[way]), data=scans)
    api.resume(run, epochs=3, on_event=heard)
    assert rows(run.folder) == rows(plain.folder) and last_weights(run.folder) == last_weights(plain.folder)
    assert "Resuming after epoch 2" in heard.text and "epoch 1" not in heard.text


def test_weights_from_a_file_that_is_not_torchs_are_noticed_too(files, scans, tmp_path, heard, expected):
    bundle = restoring(tmp_path / "b", files, first=[f"$scripts.load_arrays(@network, '{files / 'arrays.npz'}')"])
    run = api.train(bundle, data=scans, on_event=heard)
    assert rows(run.folder) == expected("epoch8.pt") and "the bundle itself loaded" in heard.text
    assert run.record.weights.source is None and run.record.weights.loaded
    assert rows(api.train(bundle, data=scans, pretrained=False).folder) == expected(None)


def test_a_part_that_the_bundle_loads_is_counted(files, scans, tmp_path, heard):
    part = "{name: value for name, value in @saved['model'].items() if name.startswith('model.0.')}"
    bundle = restoring(tmp_path / "b", files, first=[f"$monai.networks.utils.copy_model_state(@network, {part})"])
    weights = api.train(bundle, data=scans, max_iterations=1, on_event=heard).record.weights
    assert weights.source == files / "epoch8.pt" and 0 < weights.loaded < weights.total
    assert "earlier progress" not in heard.text


def test_the_bundles_own_initialisation_and_settings_are_no_restoring(files, scans, tmp_path, heard, expected):
    first = [
        "$scripts.initialise(@network)",
        "$copy.deepcopy(@network).load_state_dict(@network.state_dict())",
        "$@optimizer.param_groups[0].update(lr=0.125)",
    ]
    bundle = restoring(tmp_path / "b", files, first=["$import copy", *first])
    run, scratch = (api.train(bundle, data=scans, pretrained=each, on_event=heard) for each in (True, False))
    assert rows(run.folder) == rows(scratch.folder) != expected(None) and run.metrics[0]["lr"] == 0.125
    assert heard.text.count("none loaded") == 2 and "earlier progress" not in heard.text


def test_new_classes_reset_the_head_that_the_bundle_restores(files, scans, tmp_path, heard):
    bundle = restoring(tmp_path / "b", files, **WAYS["a handler"])
    api.train(bundle, data=scans, classes="cube", max_iterations=1, on_event=heard)
    assert "head: kept background; reset cube" in heard.text


def test_a_trainer_that_is_restored_too_late_to_undo_gets_a_warning(files, scans, tmp_path, heard):
    bundle = restoring(tmp_path / "b", files, {"_target_": "scripts.ByHand", "event": "EPOCH_STARTED"})
    api.train(bundle, data=scans, epochs=8, on_event=heard)
    assert "from epoch 1 to epoch 8" in heard.text


def test_a_schedule_that_is_built_at_the_checkpoints_epoch_gets_a_warning(files, scans, tmp_path, heard):
    bundle = restoring(tmp_path / "b", files, first=["$@optimizer.load_state_dict(@saved['opt'])"])
    api.train(bundle, data=scans, set={"lr_scheduler#last_epoch": 7}, max_iterations=1, on_event=heard)
    assert "builds its CosineAnnealingLR partway" in heard.text


@pytest.mark.long
def test_a_loader_that_only_rank_0_has_starts_all_ranks_alike(files, scans, tmp_path, nested):
    bundle = restoring(tmp_path / "b", files, **WAYS["a handler"], multi_gpu=overlay())
    run = api.train(bundle, data=scans, procs=2)
    assert rows(run.folder) == rows(api.train(nested, data=scans, procs=2, weights=files / "epoch8.pt").folder)
