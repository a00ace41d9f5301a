"""Execute a run folder in this process."""

import logging
import os
from contextlib import chdir

from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.errors import Interrupted
from bundle_trainer.runs import Run
from bundle_trainer.worker import signals
from bundle_trainer.worker.log import logging_to


def execute(run: Run, started: float) -> None:
    """Train to the end, or raise an error fit to show. `started` is when the command began, for `--time-limit`."""
    record = run.record
    rank = int(os.environ["RANK"]) if record.world_size > 1 else 0
    with signals.stop_requests(), logging_to(run.log, rank), chdir(record.directory), one_bundle(record.bundle):
        import monai.bundle

        from bundle_trainer import failures
        from bundle_trainer.worker import process

        import_from(str(record.bundle))
        try:
            with process.scope(started):
                monai.bundle.run(
                    config_file=[str(run.config_file)], meta_file=str(run.folder / "metadata.json"), logging_file=False
                )
        except (Exception, SystemExit) as error:
            logging.getLogger("bundle_trainer").exception("Training failed.")
            if signals.request.number:  # The signal reached another process of the run first.
                raise Interrupted(signals.request.number) from None
            raise failures.explain(error, run, training=signals.request.deferred) from error
