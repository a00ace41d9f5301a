"""Copy a run's numbers to TensorBoard and MLflow. A tracker that fails is reported and dropped."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.runs import Run
from bundle_trainer.training.worker.loop import RECORDING, TrainingLoop


def _scalars(training: TrainingLoop) -> dict[str, float]:
    return {name: value for name, value in training.row.items() if name != "epoch" and isinstance(value, int | float)}


class _Tracker:
    rank, order = 0, RECORDING

    def __init__(self) -> None:
        self._client: Any = None

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._client = None
            logging.getLogger("bundle_trainer").exception("The tracker failed.")
            reason = str(error).strip().partition("\n")[0][:200]
            emit("warning", f"{type(self).__name__} failed, and training goes on without it: {reason}")


class TensorBoard(_Tracker):
    def on_train_begin(self, training: TrainingLoop) -> None:
        with self._guard():
            from torch.utils.tensorboard import SummaryWriter

            # `purge_step` hides the epochs that a resume trains again.
            folder, first = training.run.folder / "tensorboard", training.trainer.state.epoch + 1
            self._client = SummaryWriter(str(folder), purge_step=None if training.last else first)
            training.context.cleanup.callback(self.on_train_end, training)

    def on_epoch_record(self, training: TrainingLoop) -> None:
        with self._guard():
            if self._client:
                for name, value in _scalars(training).items():
                    self._client.add_scalar(name, value, training.row["epoch"])
                self._client.flush()

    def on_train_end(self, training: TrainingLoop) -> None:
        with self._guard():
            if self._client:
                self._client.close()


class MLflow(_Tracker):
    """Keeps one MLflow run for a `bt` run, however often that is resumed."""

    def on_train_begin(self, training: TrainingLoop) -> None:
        # MLflow's defaults would hold up training for minutes on a server that is down, and report usage.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        with self._guard():
            from mlflow import MlflowClient

            record, runs = training.record, training.run.folder.parent
            chosen = record.settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
            self._client = client = MlflowClient(uri := chosen or f"sqlite:///{quote(str(runs))}/mlflow.db")
            self._id = self._own(training) or self._create(
                training, None if chosen else (runs / "mlartifacts").as_uri()
            )
            if not chosen:  # So that a run that is moved finds its store again.
                training.run.update(settings=record.settings.replace(tracking_uri=uri))
            client.update_run(self._id, status="RUNNING")
            logged = client.get_metric_history(self._id, "seconds")
            self._logged = {metric.step for metric in logged}
            training.context.cleanup.push(self._on_exit)

    def _own(self, training: TrainingLoop) -> str | None:
        """Return the record's MLflow run, unless this folder is a copy and the original still has it."""
        id, folder = training.record.mlflow_run, training.run.folder
        if not id or (home := Path(self._client.get_run(id).data.tags.get("bt.folder", folder))) == folder:
            return id
        with suppress(InputError):
            if (original := Run.open(home)).folder != folder and original.record.mlflow_run == id:
                emit("notice", f"This run is a copy of {home}, so it gets an MLflow run of its own.")
                return None
        self._client.set_tag(id, "bt.folder", str(folder))
        return id

    def _create(self, training: TrainingLoop, artifacts: str | None) -> str:
        from mlflow.entities import Param

        record, client = training.record, self._client
        name = record.settings.experiment or record.bundle.name
        existing = client.get_experiment_by_name(name)
        experiment = existing.experiment_id if existing else client.create_experiment(name, artifacts)
        tags = {"bt.folder": str(training.run.folder), "bt.bundle": str(record.bundle)}
        run = client.create_run(experiment, tags=tags, run_name=record.settings.run_name or record.folder.name)
        training.run.update(mlflow_run=run.info.run_id)
        # The URI may hold a password.
        values = record.settings.model_dump(mode="json", exclude_none=True, exclude={"tracking_uri"})
        values |= {"seed": record.seed, "world_size": record.world_size}
        client.log_batch(run.info.run_id, params=[Param(key, str(value)[:6000]) for key, value in values.items()])
        return run.info.run_id

    def on_epoch_record(self, training: TrainingLoop) -> None:
        with self._guard():
            # MLflow cannot take a value back, so an epoch that is trained again keeps its first one.
            if self._client and (epoch := training.row["epoch"]) not in self._logged:
                from mlflow.entities import Metric

                now = int(time.time() * 1000)
                values = {re.sub(r"[^\w./ -]", "_", name): value for name, value in _scalars(training).items()}
                self._client.log_batch(self._id, [Metric(name, value, now, epoch) for name, value in values.items()])

    def on_train_end(self, training: TrainingLoop) -> None:
        with self._guard():
            if self._client:
                for file in (training.run.model, training.run.config_file):
                    self._client.log_artifact(self._id, str(file))
        self._close("FINISHED")

    def _on_exit(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close("FAILED" if kind and issubclass(kind, Exception) else "KILLED")

    def _close(self, status: str) -> None:
        with self._guard():
            if self._client:
                self._client.set_terminated(self._id, status)
        self._client = None
