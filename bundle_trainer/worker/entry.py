"""Execute a run folder in this process."""

import logging
import os
from collections.abc import Sequence
from contextlib import chdir
from typing import Any

from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.errors import Interrupted
from bundle_trainer.runs import Run
from bundle_trainer.worker.log import logging_to
from bundle_trainer.worker.signals import StopSignal


def execute(run: Run, started: float, stop_signal: StopSignal, callback_objects: Sequence[Any] = ()) -> None:
    """Train to the end, or raise an error fit to show. `started` is when the command began, for `--time-limit`."""
    record = run.record
    rank = int(os.environ["RANK"]) if record.world_size > 1 else 0
    with stop_signal.noting(), logging_to(run.log, rank), chdir(record.directory), one_bundle(record.bundle):
        import monai.bundle

        from bundle_trainer import failures
        from bundle_trainer.worker.context import WorkerContext

        import_from(str(record.bundle))
        try:
            with WorkerContext(run, started, stop_signal, callback_objects).executing():
                monai.bundle.run(
                    config_file=[str(run.config_file)], meta_file=str(run.folder / "metadata.json"), logging_file=False
                )
        except (Exception, SystemExit) as error:
            logging.getLogger("bundle_trainer").exception("Training failed.")
            if stop_signal.number:  # The signal reached another process of the run first.
                raise Interrupted(stop_signal.number) from None
            has_begun = stop_signal.deferred  # Signals wait for a safe point from the start of training on.
            raise failures.explain(error, run, training=has_begun) from error
