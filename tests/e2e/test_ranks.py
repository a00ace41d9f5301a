import json
import socket
import subprocess
import sys

import pytest
from support import (
    BT,
    bt,
    flat_config,
    last_weights,
    nested_config,
    overlay,
    record,
    rows,
    snapshot,
    start_bt,
    with_handler,
    write_bundle,
)

from bundle_trainer import api
from bundle_trainer.errors import TrainingError

pytestmark = pytest.mark.long

PROBES = """
import atexit, json, os, signal, time
import psutil
from ignite.engine import Events
from ignite.metrics import Metric
from ignite.metrics.metric import reinit__is_reduced, sync_all_reduce

class Count(Metric):
    @reinit__is_reduced
    def reset(self):
        self.cases = 0
    @reinit__is_reduced
    def update(self, output):
        self.cases += len(output[0])
    @sync_all_reduce("cases")
    def compute(self):
        return self.cases

class Witness:
    def attach(self, engine):
        self.seen = []
        engine.on(Events.ITERATION_COMPLETED)(self.note)
        engine.on(Events.EPOCH_COMPLETED)(self.write)
    def note(self, engine):
        self.seen += [item["image"].meta["filename_or_obj"] for item in engine.state.batch]
    def write(self, engine):
        agent = psutil.Process().parent()
        sockets = [c for p in (agent, *agent.children()) for c in p.net_connections()]
        facts = {
            "cases": self.seen,
            "weights": sum(p.sum().item() for p in engine.network.parameters()),
            "lr": engine.optimizer.param_groups[0]["lr"],
            "listening": [c.laddr.ip for c in sockets if c.status == "LISTEN"],
        }
        self.seen = []
        with open(f"rank{engine.state.rank}-epoch{engine.state.epoch}.json", "w") as file:
            json.dump(facts, file)

class Fault:
    def __init__(self, kind):
        self.kind = kind
    def attach(self, engine):
        if engine.state.rank == 1:
            engine.on(Events.ITERATION_COMPLETED(once=3))(self.strike)
    def strike(self, engine):
        if self.kind == "raise":
            raise ValueError("the second rank's own trouble")
        if self.kind == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "abort at exit":
            atexit.register(os.abort)
        if self.kind == "terminate":
            engine.terminate()
        while self.kind == "hang":
            time.sleep(1)
"""
COUNT = {"cases": {"_target_": "scripts.Count", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}}


def witnessed(tmp_path, epoch):
    return [json.loads((tmp_path / f"rank{rank}-epoch{epoch}.json").read_text()) for rank in (0, 1)]


def score_on_one_rank(bundle, run, scans, val_split):
    """Validate a run's weights again. No step changes them, nor their normalisation statistics."""
    still = {
        "train#trainer#iteration_update": "$lambda engine, batch: {'loss': 0.0}",
        "train#handlers": [nested_config()["train"]["handlers"][1]],
    }
    return api.train(bundle, data=scans, val_split=val_split, weights=run / "models" / "model.pt", epochs=1, set=still)


def test_an_overlay_runs_on_the_cpu_even_if_it_cuts_off_the_scheduler_and_validation(tmp_path, scans):
    config = with_handler(nested_config(), "Witness")
    config["validate"]["evaluator"]["additional_metrics"] = COUNT
    bundle = write_bundle(tmp_path / "b", config, multi_gpu=overlay(keep=1) | {"optimizer#lr": 0.04}, scripts=PROBES)
    before, out = snapshot(bundle), tmp_path / "run"

    done = bt("train", bundle, "--data", scans, "--device", "cpu", "--procs", 2, "--val-split", 0.3, "--out", out)

    assert done.stderr.count("Epoch 2/2") == 1 and snapshot(bundle) == before
    assert record(out)["world_size"] == 2
    assert [(row["lr"], row["cases"]) for row in rows(out)] == [(0.04, 3), (pytest.approx(0.02), 3)]
    first, second = witnessed(tmp_path, epoch=2)
    assert (first["weights"], first["lr"]) == (second["weights"], second["lr"])
    train = [case["image"] for case in json.loads((out / "split.json").read_text())["train"]]
    assert {*first["cases"], *second["cases"]} == set(train) and len(first["cases"]) == 4
    assert first["cases"] != witnessed(tmp_path, epoch=1)[0]["cases"]
    assert set(first["listening"]) == {"127.0.0.1"}
    alone = score_on_one_rank(bundle, out, scans, 0.3)
    assert alone.record.best.value == pytest.approx(record(out)["best"]["value"], abs=1e-6)


def test_a_bundle_without_an_overlay_gets_ddp_even_with_fewer_validation_cases_than_ranks(tmp_path, scans):
    config = flat_config()
    config["fitter"]["train_handlers"].append({"_target_": "scripts.Witness"})
    config["scorer"]["additional_metrics"] = COUNT
    run = api.train(write_bundle(tmp_path / "b", config, scripts=PROBES), data=scans, procs=2, val_split=0.1)
    first, second = witnessed(tmp_path, epoch=1)
    assert first["weights"] == second["weights"] != witnessed(tmp_path, epoch=2)[0]["weights"]
    assert not set(first["cases"]) & set(second["cases"])
    assert run.metrics[-1]["cases"] == 1
    assert not any(name.startswith("module.") for name in last_weights(run.folder))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("raise", "^Rank 1: ValueError: the second rank's own trouble"),
        ("die", "rank 1 was killed by SIGKILL.*memory"),
        ("hang", "did not answer for 10 s.*--rank-timeout"),
    ],
)
def test_a_failing_rank_fails_the_run_with_its_own_cause(tmp_path, scans, kind, message):
    bundle = write_bundle(tmp_path / "b", with_handler(nested_config(), "Fault", kind=kind), scripts=PROBES)
    with pytest.raises(TrainingError, match=message):
        api.train(bundle, data=scans, procs=2, rank_timeout=10 if kind == "hang" else 600, out="run")
    assert record(tmp_path / "run")["status"] == "failed"


def test_a_rank_that_crashes_after_its_work_does_not_fail_the_run(tmp_path, scans):
    bundle = write_bundle(tmp_path / "b", with_handler(nested_config(), "Fault", kind="abort at exit"), scripts=PROBES)
    run = api.train(bundle, data=scans, procs=2)
    assert (run.status, run.record.epochs_done) == ("finished", 2) and "SIGABRT" in run.log.read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_nodes_train_one_run_and_a_stop_on_one_rank_ends_both(tmp_path, scans):
    bundle = write_bundle(tmp_path / "b", with_handler(nested_config(), "Fault", kind="terminate"), scripts=PROBES)
    shared = ("--data", scans, "--epochs", 9, "--nodes", 2, "--rendezvous", f"127.0.0.1:{free_port()}", "--out", "run")
    nodes = [start_bt("train", bundle, *shared, "--node-rank", rank) for rank in (1, 0)]
    outputs = [node.communicate(timeout=400) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    summary = record(tmp_path / "run")
    assert (summary["status"], summary["world_size"], summary["epochs_done"]) == ("finished", 2, 2)


def test_inside_torchrun_bt_joins_the_launch(nested, scans, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", *BT[1:], "train", nested, "--data", scans, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads(done.stdout) == record(folder)
    assert (record(folder)["status"], record(folder)["world_size"]) == ("finished", 2)
