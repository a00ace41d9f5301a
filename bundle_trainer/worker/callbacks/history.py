"""Write a row of `metrics.jsonl` for each epoch, once."""

from bundle_trainer.runs.events import emit
from bundle_trainer.worker.loop.training import RECORDING, Training


class History:
    rank, order = 0, RECORDING

    def on_train_begin(self, training: Training) -> None:
        state = training.trainer.state
        # A run that had ended keeps the row of its last epoch, even if a stop cut that epoch short.
        done = training.epochs_begun if training.last else state.epoch
        if (earlier := training.record.epochs_done) > training.epochs_begun:
            epochs = f"Epoch {earlier} is" if earlier == done + 1 else f"Epochs {done + 1} to {earlier} are"
            emit("notice", f"{epochs} in no checkpoint, and will be trained again.")
        training.run.rewind_metrics(done)
        training.run.update(epochs_done=done, epochs=state.max_epochs)

    def on_epoch_record(self, training: Training) -> None:
        training.run.append_metrics(training.row)
        training.run.update(epochs_done=training.row["epoch"], epochs=training.trainer.state.max_epochs)
