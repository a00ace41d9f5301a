import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bundle_trainer import api


def test_mlflow_keeps_one_run_across_a_resume(nested, scans, tmp_path):
    run = api.train(nested, data=scans, tracking="mlflow", experiment="boxes", run_name="first", out="my runs/one")
    api.resume(run, epochs=3)

    from mlflow import MlflowClient

    client = MlflowClient(run.record.settings.tracking_uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("boxes").experiment_id])
    assert (logged.info.run_name, logged.info.status, logged.data.params["seed"]) == ("first", "FINISHED", "123")
    history = sorted((each.step, each.value) for each in client.get_metric_history(logged.info.run_id, "train_loss"))
    assert history == [(row["epoch"], row["train_loss"]) for row in run.metrics] and len(history) == 3
    (stored,) = tmp_path.glob("my runs/mlartifacts/**/model.pt")
    assert stored.read_bytes() == run.model.read_bytes()
    assert (tmp_path / "my runs" / "mlflow.db").exists()

    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("train_loss")] == pytest.approx([value for _, value in history])


def test_a_tracker_that_fails_does_not_end_training(nested, scans, heard):
    run = api.train(nested, data=scans, tracking="mlflow", tracking_uri="no-such-store://x", on_event=heard)
    assert run.status == "finished" and heard.text.count("MLflow failed") == 1
