"""Execute a run folder in this process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

from bundle_trainer.bundle.requirements import is_local
from bundle_trainer.errors import Interrupted
from bundle_trainer.runs import Run
from bundle_trainer.runtime import signals
from bundle_trainer.runtime.log import logging_to


def execute(run: Run, started: float) -> None:
    """Train to the end, or raise an error fit to show. `started` is when the command began, for `--time-limit`."""
    record = run.record
    rank = int(os.environ["RANK"]) if record.world_size > 1 else 0
    with signals.stop_requests(), logging_to(run.log, rank), chdir(record.directory), one_bundle(record.bundle):
        import monai.bundle

        from bundle_trainer.runtime import failures, process

        process.import_from(str(record.bundle))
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


@contextmanager
def one_bundle(root: Path) -> Iterator[None]:
    """Leave nothing of the bundle behind: the next one calls its package `scripts` too."""
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "scripts"}
    path, bytecode, modules = list(sys.path), sys.dont_write_bytecode, set(sys.modules)
    try:
        yield
    finally:
        new = set(sys.modules) - modules
        own = {top for top in new if "." not in top and is_local(root, top)}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.modules.update(hidden)
        sys.path[:], sys.dont_write_bytecode = path, bytecode
