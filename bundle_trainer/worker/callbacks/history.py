"""Write a row of `metrics.jsonl` for each epoch, once."""

from bundle_trainer.worker.loop.training import RECORDING, Training


class History:
    rank, order = 0, RECORDING

    def on_train_begin(self, training: Training) -> None:
        state = training.trainer.state
        # A run that had ended keeps the row of its last epoch, even if a stop cut that epoch short.
        done = -(-state.iteration // state.epoch_length) if training.last and state.epoch_length else state.epoch
        training.run.rewind_metrics(done)
        training.run.update(epochs_done=done, epochs=state.max_epochs)

    def on_epoch_record(self, training: Training) -> None:
        training.run.append_metrics(training.row)
        training.run.update(epochs_done=training.row["epoch"], epochs=training.trainer.state.max_epochs)
