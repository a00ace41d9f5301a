import json
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from support import last_weights, nested_config, record, rows, weights, write_bundle
from two_heads import ROUTES, write_two_heads

from bundle_trainer import AverageWeights, api
from bundle_trainer.components.callbacks import HOOKS, listing
from bundle_trainer.errors import InputError, Interrupted, TrainingError
from bundle_trainer.report.command import command_of
from bundle_trainer.settings import Settings

HANDLER = "bundle_trainer.components.handler.CallbackHandler"


class Diary:
    def __init__(self):
        self.heard = []

    def on_train_end(self, training):
        self.heard.append("train_end")
        # `--speed` adds watchers once it knows the device.
        self.listed = listing(each for each in training.callbacks if ".speed." not in type(each).__module__)


for _hook in set(HOOKS) - {"on_train_end"}:
    setattr(Diary, _hook, lambda self, training, name=_hook[3:]: self.heard.append(name))


class Counter:
    def __init__(self):
        self.count = 0
        self.seen = []

    def on_batch_end(self, training):
        self.count += 1
        self.seen.append(np.array([len(training.batch["image"]), *training.scores.values()]))

    def state_dict(self):
        return {"count": self.count, "seen": self.seen}

    def load_state_dict(self, state):
        self.count, self.seen = state["count"], state["seen"]


class Meddler:
    """Adds a callback in mid-training, and sends SIGTERM at a step."""

    def __init__(self, stop_at=None):
        self.stop_at, self.late = stop_at, Counter()

    def on_batch_begin(self, training):
        if training.iteration >= 2 and self.late not in training.callbacks:
            training.callbacks.append(self.late)
        if training.iteration == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)


def checkpoint(folder):
    return torch.load(max(Path(folder, "checkpoints").iterdir()), weights_only=True)


def average_in(folder):
    return {name: each.tolist() for name, each in checkpoint(folder)["callbacks"]["AverageWeights"]["average"].items()}


def test_hooks_fire_in_order_and_as_the_dry_run_lists_them(nested, scans):
    diary, options = Diary(), {"data": scans, "epochs": 1, "accumulate": 2, "patience": 3, "clip_grad": 1}
    planned = api.hooks(api.plan(nested, callback=diary, **options))
    api.train(nested, callback=diary, **options)
    update = ["batch_begin", "batch_end", "batch_begin", "gradients", "optimizer_step", "batch_end"]
    validation = ["eval_begin", "prediction", "prediction", "validation_end", "eval_end"]
    closing = ["epoch_trained", "epoch_end", "epoch_record", "train_end"]
    assert diary.heard == ["process_start", "train_begin", "epoch_begin", *update * 2, *validation, *closing]
    assert diary.listed == planned
    assert planned["on_validation_end"] == ["BestWeights", "Examples", "Patience", "Diary"]


def test_a_resume_is_exact_with_averaging_accumulation_and_callback_state(nested, scans):
    options = {"data": scans, "ema": 0.9, "clip_grad": 0.5, "accumulate": 2, "deterministic": True}
    whole = api.train(nested, callback=[unbroken := Counter(), Meddler()], **options)
    with pytest.raises(Interrupted):
        api.train(nested, callback=[Counter(), Meddler(stop_at=5)], out="cut", **options)
    assert checkpoint("cut")["iteration"] == 6
    with pytest.raises(InputError, match=r"objects from Python \(Counter, Meddler\)"):
        api.resume("cut")
    counter, meddler = Counter(), Meddler()
    api.resume("cut", callback=[counter, meddler])
    assert (counter.count, meddler.late.count) == (8, 7)
    assert repr(counter.seen) == repr(unbroken.seen)
    assert (rows("cut"), last_weights("cut")) == (rows(whole.folder), last_weights(whole.folder))
    assert weights("cut/models/model.pt") == weights(whole.model)


def test_the_average_is_validated_and_saved_and_training_never_sees_it(nested, scans):
    class Validated:
        def on_prediction(self, training):
            self.weights = {name: each.tolist() for name, each in training.network.state_dict().items()}
            self.shapes = training.batch["image"].shape, training.prediction.shape

    seen, options = Validated(), {"data": scans, "epochs": 1}
    averaged = api.train(nested, ema=0.9, callback=seen, **options)
    plain = api.train(nested, **options)
    assert last_weights(api.train(nested, ema=0.9, callback=AverageWeights(0.1), **options).folder) == last_weights(
        plain.folder
    )
    unscored = api.train(nested, val_split=0, ema=0.9, **options)
    assert last_weights(averaged.folder) == last_weights(plain.folder) != seen.weights
    assert average_in(averaged.folder).items() <= seen.weights.items()
    assert weights(averaged.model) == seen.weights
    assert average_in(unscored.folder).items() <= weights(unscored.model).items()
    assert seen.shapes == ((1, 1, 12, 12, 12), (1, 2, 12, 12, 12))


PROBE = """
import json
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from bundle_trainer import Trainer

class Probe:
    def __init__(self):
        self.exchanges, self.ranks = [], []

    def on_process_start(self, training):
        def note(group, bucket):
            self.exchanges.append(training.iteration)
            return allreduce_hook(group, bucket)
        if training.world_size > 1:
            training.trainer.network.register_comm_hook(None, note)
            self.pooled, pool = set(), training.ranks.sum
            training.ranks.sum = lambda *values: self.pooled.add(training.iteration) or pool(*values)

    def on_epoch_begin(self, training):
        self.ranks.append(training.rank)

    def on_train_end(self, training):
        # The ranks have a process group already, which spares the test of the Python trainer its own launch.
        trainer = Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[Stop(epoch=2)])
        trainer.freeze("bias")
        trainer.fit([(torch.randn(4, 1), torch.randn(4, 1))] * 2, epochs=9)
        found = {
            "exchanges": self.exchanges,
            "pooled between updates": 3 in getattr(self, "pooled", ()),
            "sums": [float(each.sum()) for each in training.network.parameters()],
            "python": [trainer.iteration, trainer.network.weight.item(), trainer.network.bias.item()],
        }
        (training.run.folder / f"probe{training.rank}.json").write_text(json.dumps(found))

    def state_dict(self):
        return {"ranks": self.ranks}

    def load_state_dict(self, state):
        self.ranks = state["ranks"]

class Stop:
    rank = 1

    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, training):
        assert training.rank == 1
        if training.epoch == self.epoch:
            training.stop("rank one")
"""


@pytest.mark.long
def test_two_ranks_route_accumulate_stop_together_and_keep_their_own_state(tmp_path, scans, heard):
    Path("probe.py").write_text(PROBE)
    callbacks = ["probe:Probe", {"_target_": "probe.py:Stop", "epoch": 2}]
    options = ROUTES | {"data": scans, "accumulate": 2, "ema": 0.9, "epochs": 1, "out": "run", "on_event": heard}
    run = api.train(write_two_heads(tmp_path / "two"), callback=callbacks, **options)
    assert "Callback Stop never runs" in heard.text
    # As if a second rank had saved it, which spares a launch.
    torch.save(checkpoint("run") | {"callbacks_by_rank": {1: {"Probe": {"ranks": [1]}}}}, run.checkpoints[0])

    api.resume(run, epochs=4, procs=2)
    saved = checkpoint("run")
    assert (run.record.stopped_by, saved["iteration"]) == ("rank one", 4)
    assert saved["callbacks"]["Probe"] == {"ranks": [0, 0]}
    assert saved["callbacks_by_rank"] == {1: {"Probe": {"ranks": [1, 1]}}}
    first, second = (json.loads(Path(f"run/probe{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert (first["exchanges"], first["python"][0]) == ([4], 4) and not first["pooled between updates"]


def test_objects_are_refused_where_they_cannot_go(nested, scans):
    for options in ({"procs": 2}, {"slurm": True}):
        with pytest.raises(InputError, match=r"cannot be sent to other processes.*file\.py:Class"):
            api.train(nested, data=scans, callback=Counter(), out="run", **options)
    with pytest.raises(InputError, match=r"take an object"):
        api.cross_validate(nested, data=scans, folds=2, callback=Counter(), out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gone.py:Log", "there is no file"),
        ("gone:Log", "No module named 'gone'"),
        ("broken.py:Log", r"ZeroDivisionError.*\n.*broken.py:1"),
        ("mine.py:Lag", "Did you mean Log"),
        ("mine.py:Log(evry=2)", r"unexpected keyword argument 'evry'. It takes Log\(every=1\)"),
        ("mine.py:Log(every='2')", "every is text here, but must be a number"),
        ("mine.py:Typo", "on_epoch_ended is no hook. Did you mean on_epoch_end"),
    ],
)
def test_a_faulty_callback_is_refused_before_the_folder_exists(nested, spec, message):
    Path("broken.py").write_text("1 / 0")
    Path("mine.py").write_text(
        "class Log:\n def __init__(self, every=1): pass\n def on_epoch_end(self, training): pass\n"
        "class Typo:\n def on_epoch_ended(self, training): pass\n"
    )
    with pytest.raises(InputError, match=message):
        api.train(nested, callback=spec, out="run")
    assert not Path("run").exists()


def test_a_plan_runs_no_callback_of_the_bundle_and_a_failing_hook_is_named(tmp_path, scans):
    scripts = "open('ran', 'w').close()\nclass Own:\n def on_train_begin(self, training): {}['key']\n"
    config = nested_config()
    config["train"]["handlers"].append({"_target_": HANDLER, "callbacks": [{"_target_": "scripts.Own"}]})
    bundle = write_bundle(tmp_path / "bundle", config, scripts=scripts)
    Path("mine.py").write_text("from scripts import Own")
    specs = ["scripts:Own", "bundle/scripts/__init__.py:Own", "mine.py:Own"]
    assert len(api.plan(bundle, callback=specs).unread_callbacks) == 4
    assert not Path("ran").exists()
    with pytest.raises(TrainingError, match=r"Callback Own failed in on_train_begin. KeyError.*\n.*__init__.py:3"):
        api.train(bundle, data=scans, callback=specs, out="run")
    assert record("run")["status"] == "failed"


def test_stock_monai_runs_the_handler(scans):
    diary, config = Diary(), nested_config() | {"dataset_dir": str(scans.parent), "epochs": 1}
    config["train"]["handlers"][2:] = [
        {"_target_": HANDLER, "callbacks": "$[diary]", "evaluator": "@validate#evaluator"}
    ]
    config["train"]["trainer"]["amp"], config["validate"]["handlers"] = False, []
    ConfigParser(config, globals={"diary": diary}).get_parsed_content("run")
    step = ["batch_begin", "gradients", "optimizer_step", "batch_end"]
    validation = ["eval_begin", "prediction", "prediction", "validation_end", "eval_end"]
    closing = ["epoch_trained", "epoch_end", "epoch_record", "train_end"]
    assert diary.heard == ["process_start", "train_begin", "epoch_begin", *step * 4, *validation, *closing]


def test_substeps_one_output_prediction_and_the_repeated_command(tmp_path, scans):
    Path("note.py").write_text(
        "class Note:\n def __init__(self, file): self.file = file\n"
        " def on_prediction(self, training): open(self.file, 'w').write(str(list(training.prediction.shape)))\n"
        " def state_dict(self): return {'lost': {1}}\n def load_state_dict(self, state): pass\n"
    )
    loss = {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True}
    options = {"outputs": [0], "substeps": 3, "ema": 0.5, "clip_grad": 2, "epochs": 1, "set": {"loss": loss}}
    options["set"]["network_def#_target_"] = "scripts.Named"  # A sliding window sorts `edge` before `mask`.
    note, heard = "note.py:Note(file='$a #1 @b')", []
    run = api.train(write_two_heads(tmp_path / "two"), data=scans, callback=note, on_event=heard.append, **options)
    assert checkpoint(run.folder)["parts"]["trainer.optimizer"]["state"][0]["step"] == 12
    assert any("lose part of the state of callback Note" in event.text for event in heard)

    words = shlex.split(command_of(run.record))[3:]
    typed = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert typed["callback"] == note
    assert Settings.gather(**typed).replace(set={}) == run.record.settings.replace(set={})

    Path("$a #1 @b").unlink()
    assert api.predict(run, scans.with_name("case0_image.nii.gz"), out="masks", callback=note).done
    assert Path("$a #1 @b").read_text() == "[1, 2, 12, 12, 12]"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"_target_": "scripts.OwnTrainer"}, {"accumulate": 2}, "--accumulate needs MONAI's SupervisedTrainer"),
        ({"prepare_batch": "$print"}, {"inputs": "a,b"}, "already chooses the inputs"),
        ({"accumulation_steps": 4}, {"substeps": 2}, "Add --accumulate 1"),
    ],
)
def test_a_step_that_the_bundle_cannot_take_is_refused(tmp_path, change, options, message):
    config = nested_config()
    config["train"]["trainer"] |= change
    with pytest.raises(InputError, match=message):
        api.plan(write_bundle(tmp_path / "bundle", config), **options)


def test_a_resume_notices_a_changed_callback_file(nested, scans):
    (file := Path("mine.py")).write_text("class Log:\n def on_epoch_end(self, training): pass\n")
    run = api.prepare(nested, data=scans, callback="mine.py:Log")
    file.write_text(file.read_text().replace("pass", "print(1)"))
    with pytest.raises(InputError, match=r"mine\.py has changed"):
        api.resume(run)
