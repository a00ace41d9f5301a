"""List the quick import of MONAI, which the `bt` program has made before there was a worker."""

from collections.abc import Iterator

from bundle_trainer.compat import lazy_imports
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Unit


class LateImports(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return lazy_imports.is_in_force()

    def apply(self, context: WorkerContext) -> Iterator[str]:
        yield "optional libraries imported on first use"
