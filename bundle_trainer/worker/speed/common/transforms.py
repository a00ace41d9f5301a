"""Give the bundle's transforms their quicker ways."""

from collections.abc import Iterator

from bundle_trainer.quick.discrete import argmax_by_max
from bundle_trainer.quick.reading import quick_gzip, read_in_order
from bundle_trainer.quick.resampling import resample_by_axis
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Unit, on_cpu


class QuickReading(Unit[WorkerContext]):
    def apply(self, context: WorkerContext) -> Iterator[str]:
        context.cleanup.enter_context(quick_gzip())
        yield "ISA-L for gzip"
        if read_in_order(context.built.values()):
            yield "NIfTI voxels reordered in blocks"


class ResampleByAxis(Unit[WorkerContext]):
    def apply(self, context: WorkerContext) -> Iterator[str]:
        if resample_by_axis(context.built.values()):
            yield "resampling axis by axis"


class ArgmaxByMax(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        if argmax_by_max(context.built.values()):
            yield "max in place of argmax"
