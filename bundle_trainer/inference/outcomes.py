"""Predict for a series of cases, and read the next one while the network works on this one."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from bundle_trainer import failures
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.names import case_files
from bundle_trainer.errors import TrainingError
from bundle_trainer.inference.inputs import InputWatch
from bundle_trainer.inference.predictor import Predictor
from bundle_trainer.model.pipeline import Pipeline
from bundle_trainer.optimizations.transforms import quick_gzip
from bundle_trainer.tasks.values import Loaded, Prediction

# A larger case waits its turn. Reading it is the peak of the memory, to which the network would add.
_MOST_BYTES_AHEAD = 100e6


@dataclass(frozen=True)
class Outcome:
    """A case has either a prediction, with what was `noticed` in its image, or the reason for its `failure`."""

    case: Case
    prediction: Prediction | None = None
    noticed: Sequence[Finding] = ()
    failure: str = ""


def outcomes(predictor: Predictor, cases: Sequence[Case], familiar: TrainingDistribution) -> Iterator[Outcome]:
    first = predictor.pipeline
    reads_ahead = first.quick and first.loads_plainly and not predictor.watch and len(cases) > 1
    # Inverting a transform changes its state for a while, so two cases at once need transforms of their own.
    pipelines = [first, Pipeline(first.model, first.device, quick=True)] if reads_ahead else [first]
    watches = [InputWatch(pipeline, familiar) for pipeline in pipelines]

    def load(number: int) -> Loaded:
        return pipelines[number % len(pipelines)].load(cases[number].fields)

    def outcome(number: int, loaded: Callable[[], Loaded]) -> Outcome:
        case, turn = cases[number], number % len(pipelines)
        try:
            return Outcome(case, predictor.predict(loaded(), pipelines[turn]), watches[turn].compare(case))
        except TrainingError:  # A callback failed, which is not this image's fault.
            raise
        except Exception as error:
            return Outcome(case, failure=watches[turn].misfit(case) or failures.cause(error))

    with ExitStack() as stack:
        if reads_ahead:
            stack.enter_context(quick_gzip())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        reader = stack.enter_context(ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)))
        ahead: dict[int, Future[Loaded]] = {}

        def take(number: int) -> Loaded:
            try:
                return ahead.pop(number).result() if number in ahead else load(number)
            finally:
                if reads_ahead and number + 1 < len(cases) and _is_small(cases[number + 1]):
                    ahead[number + 1] = reader.submit(load, number + 1)

        for number in range(len(cases)):
            yield outcome(number, partial(take, number))


def _is_small(case: Case) -> bool:
    return sum(file.stat().st_size for file in case_files(case.fields) if file.is_file()) <= _MOST_BYTES_AHEAD
