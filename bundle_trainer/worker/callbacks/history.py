"""Write a row of `metrics.jsonl` for each epoch, once, and keep the record up with it."""

import torch

from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Observed
from bundle_trainer.worker.loop.precision import is_mixed
from bundle_trainer.worker.loop.training import RECORDING, Training


class History:
    rank, order = 0, RECORDING

    def __init__(self) -> None:
        self._batch = 0
        self._sizes: set[tuple[int, ...] | None] = set()

    def on_train_begin(self, training: Training) -> None:
        if (seen := training.record.observed) and seen.batch:
            self._batch, self._sizes = seen.batch, {seen.size}
        state = training.trainer.state
        # A run that had ended keeps the row of its last epoch, even if a stop cut that epoch short.
        done = training.epochs_begun if training.last else state.epoch
        if (earlier := training.record.epochs_done) > training.epochs_begun:
            epochs = f"Epoch {earlier} is" if earlier == done + 1 else f"Epochs {done + 1} to {earlier} are"
            emit("notice", f"{epochs} in no checkpoint, and will be trained again.")
        training.run.rewind_metrics(done)
        training.run.update(epochs_done=done, epochs=state.max_epochs)

    def on_batch_end(self, training: Training) -> None:
        images = training.batch.get("image") if isinstance(training.batch, dict) else None
        if isinstance(images, torch.Tensor) and images.ndim > 2:
            self._batch = max(self._batch, len(images))
            self._sizes.add(tuple(images.shape[2:]))

    def on_epoch_record(self, training: Training) -> None:
        training.run.append_metrics(training.row)
        progress = {"epochs_done": training.row["epoch"], "epochs": training.trainer.state.max_epochs}
        training.run.update(**progress, observed=self._observed(training))

    def _observed(self, training: Training) -> Observed:
        return Observed(
            network=type(training.network).__name__,
            parameters=sum(
                each.numel() for each in training.network.parameters() if not torch.nn.parameter.is_lazy(each)
            ),
            steps=training.iteration,
            batch=self._batch or None,
            size=next(iter(self._sizes)) if len(self._sizes) == 1 else None,
            mixed_precision=is_mixed(training.trainer, training.network, training.context.settings, training.device),
        )
