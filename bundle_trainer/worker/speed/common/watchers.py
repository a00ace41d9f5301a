"""Tell a trainer whose steps only MONAI's and Ignite's own code looks at."""

import inspect
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Accuracy
from monai import handlers
from monai.engines import SupervisedTrainer

from bundle_trainer.compat.ignite import handlers_of
from bundle_trainer.compat.monai import is_housekeeping, postprocessing_of
from bundle_trainer.worker.cache.prefix import is_monais_own, steps_within
from bundle_trainer.worker.loop.precision import scale_nothing, widen_outputs

REPORTERS = (handlers.StatsHandler, handlers.TensorBoardStatsHandler)
_BLIND = (handlers.LrScheduleHandler, handlers.ValidationHandler, handlers.CheckpointSaver, handlers.LogfileHandler)


def has_only_known_watchers(trainer: Engine) -> bool:
    """Any other code in its handlers, metrics or postprocessing may count on all that a stock step gives."""

    def is_known(part: Any) -> bool:
        if type(part) in (*REPORTERS, *_BLIND, Accuracy):
            functions = filter(inspect.isroutine, vars(part).values())
            return all(str(each.__module__).startswith(("monai.", "ignite.")) for each in functions)
        return part in (trainer, scale_nothing, widen_outputs) or is_housekeeping(part)

    return (
        type(trainer) is SupervisedTrainer
        and all(map(is_known, handlers_of(trainer)))
        and all(map(is_monais_own, steps_within(postprocessing_of(trainer))))
    )
