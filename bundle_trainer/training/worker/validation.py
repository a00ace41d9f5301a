"""Run the bundle's evaluator, and read a score from it."""

import gc
import re
from collections.abc import Callable
from contextlib import nullcontext

import torch
from ignite.engine import Engine
from ignite.metrics import EpochMetric, Metric
from monai.inferers import SlidingWindowInferer

from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.compat.ignite import as_single_process, forget_failed_run, handlers_of
from bundle_trainer.events import emit
from bundle_trainer.failures import error_chain

_ERRORS = re.compile(r"loss|error|distance|hausdorff|(^|_)(r?mse|mae|hd(95)?|dist)($|_)", re.IGNORECASE)


def key_metric(config: Config, ids: Ids, evaluator: Engine) -> tuple[str | None, bool]:
    """Return the metric that picks the best weights, as the bundle's saver would, and whether lower is better."""
    own = config.reachable(ids.evaluator or "", stop=[ids.trainer])
    saver = next((id for id in ids.savers if id in own), "")
    name = config.value(f"{saver}#key_metric_name") or evaluator.state.key_metric_name
    declared = bool(config.value(f"{saver}#key_metric_negative_sign")) or bool(evaluator.metric_cmp_fn(0.0, 1.0))
    if name and not declared and _ERRORS.search(name) and "neg" not in name:
        emit("notice", f"{name} looks like an error, so its lowest value counts as the best.")
        return name, True
    return name, declared


def pools_scores(evaluator: Engine) -> bool:
    """Tell whether the metrics are known to gather the ranks' cases. A bundle's own may score one rank's alone."""
    metrics = [each for each in handlers_of(evaluator) if isinstance(each, Metric)]
    if any(isinstance(each, EpochMetric) for each in metrics):  # It can gather only shares of one size.
        return False
    return all(type(each).compute.__module__.startswith(("monai.", "ignite.", "bundle_trainer.")) for each in metrics)


def run_evaluator(evaluator: Engine, run: Callable[[int], None], epoch: int) -> None:
    """Validate. If whole volumes do not fit on the GPU, begin again and stitch them on the CPU from now on."""
    with nullcontext() if getattr(evaluator.data_loader, "shared", True) else as_single_process():
        try:
            run(epoch)
            return
        except Exception as error:
            inferer = getattr(evaluator, "inferer", None)
            out_of_memory = any(isinstance(each, torch.OutOfMemoryError) for each in error_chain(error))
            if not out_of_memory or not isinstance(inferer, SlidingWindowInferer) or inferer.device == "cpu":
                raise
        emit(
            "warning", "Validation ran out of GPU memory, so its windows are now stitched on the CPU, which is slower."
        )
        inferer.sw_device, inferer.device = evaluator.state.device, "cpu"
        evaluator.state.device = torch.device("cpu")
        if hasattr(evaluator.data_loader, "ahead_to"):
            evaluator.data_loader.ahead_to = None
        evaluator.state.output = evaluator.state.batch = None
        forget_failed_run(evaluator)
        gc.collect()  # A forked worker would abort if it were the one to free the failed attempt's tensors.
        torch.cuda.empty_cache()
        run(epoch)
