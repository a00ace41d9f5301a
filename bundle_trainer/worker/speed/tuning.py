"""Choose the optimisations for a run, apply them, and list them in the log."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import torch
from ignite.engine import Engine
from monai.engines import default_prepare_batch

from bundle_trainer.compat import lazy_imports
from bundle_trainer.components.sources import Sources
from bundle_trainer.machine import usable_cores
from bundle_trainer.runs.record import Record
from bundle_trainer.worker.batches.serving import Batches, Supply, own_workers
from bundle_trainer.worker.cache.dataset import CachedDataset
from bundle_trainer.worker.cache.keys import code_key
from bundle_trainer.worker.distributed.ranks import Ranks
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.process import current_scope
from bundle_trainer.worker.speed.common import caching, feeding, numerics, optimizers, outputs, process, transforms
from bundle_trainer.worker.speed.cpu import layers, networks
from bundle_trainer.worker.speed.cuda import loss_lag


def _note(unit: str, applied: object = True) -> None:
    if applied:
        logging.getLogger("bundle_trainer").info("Speed: %s", unit)


class Tuning:
    """With `--speed off`, every method leaves things as the bundle has them."""

    def __init__(self, record: Record, device: torch.device, ranks: Ranks, built: Mapping[str, Any]) -> None:
        self.record, self.device, self.ranks, self.built = record, device, ranks, built
        self.level, self.settings = record.settings.speed, record.settings
        self.cores = max(1, usable_cores() // record.compute.procs)
        self.caching_seconds = 0.0
        self._cached: list[CachedDataset] = []
        if self.level == "off":
            return
        if self.level == "max" and device.type == "cuda":
            self.settings = numerics.with_gpu_defaults(self.settings, torch.cuda.get_device_capability(device)[0] >= 8)
            _note(f"mixed precision in {self.settings.amp_dtype}", self.settings.amp_dtype)
            _note("channels-last", self.settings.channels_last)
        current_scope().cleanup.enter_context(transforms.quick_gzip())
        _note("ISA-L for gzip")
        _note("random transforms reseeded in place, where they are MONAI's")
        _note("optional libraries imported on first use", lazy_imports.is_in_force())
        _note("resampling axis by axis", transforms.resample_by_axis(list(built.values())))
        _note("max in place of argmax", device.type == "cpu" and transforms.argmax_by_max(list(built.values())))
        self._store, self._code = caching.open_store(), code_key(record.bundle)

    def supply(self, engine: Engine, side: str) -> Supply:
        """Decide how an engine gets its batches, and fill the cache for it."""
        loader, chosen = engine.data_loader, self.settings.workers
        if self.level == "off":
            return Supply(loader.dataset, chosen, loader.pin_memory)
        started = time.perf_counter()
        if isinstance(dataset := loader.dataset, Sources):
            cached, dataset = None, Sources([self._cache(part, side) or part for part in dataset.datasets])
        else:
            cached = self._cache(dataset, side)
        self.caching_seconds += time.perf_counter() - started

        on_gpu = self.device.type == "cuda"
        may_stay = on_gpu and self.level == "max" and not chosen
        if may_stay and cached and numerics.fits_on_device(cached, torch.cuda.mem_get_info(self.device)[0]):
            cached.hold_on(self.device)
            _note(f"{side} cases and their augmentation on the GPU")
            return Supply(cached, 0, reseed_in_place=True)
        workers = (
            feeding.fitted_workers(own_workers(loader), self.device.type, self.cores) if chosen is None else chosen
        )
        _note(f"{workers} {side} workers in place of {loader.num_workers}", workers != loader.num_workers)
        # Pinning takes a thread beside the workers; without workers it would only add a copy.
        pinned = on_gpu and bool(workers or loader.pin_memory)
        ahead = pinned and self.settings.non_blocking is not False and engine.prepare_batch is default_prepare_batch
        _note(f"pinned {side} batches", pinned)
        _note(f"{side} batches sent ahead of their step", ahead)
        return Supply(cached or dataset, workers, pinned, self.device if ahead else None, reseed_in_place=True)

    def _cache(self, dataset: Any, side: str) -> CachedDataset | None:
        cached = caching.on_disk(dataset, self._store, self._code)
        if cached:
            caching.fill(cached, dataset, self.ranks, self.cores)
            self._cached.append(cached)
        self.ranks.sum(0)  # Each has filled its share.
        if not cached or (cached.trouble.value and not any(map(cached.is_stored, range(len(cached))))):
            caching.fill_in_memory(dataset)
            return None
        _note(f"disk cache for the {side} cases")
        _note("places to crop at, listed once", cached.lists_places)
        return cached

    def networks(self, trainer: Engine) -> None:
        if self.level == "off":
            return
        cleanup = current_scope().cleanup
        if self.device.type == "cpu":
            modules = [part for part in vars(trainer).values() if isinstance(part, torch.nn.Module)]
            rerouted = sum(layers.reroute_layers(module) for module in modules)
            _note(f"quicker routes through {rerouted} layers", rerouted)
        if self.level == "safe" and self.device.type == "cpu":
            _note("Adam updates all tensors in one call", optimizers.update_together(vars(trainer).values()))
        if self.level == "max":
            _note("fused optimizers", self.device.type != "mps" and optimizers.fuse_optimizers(vars(trainer).values()))
        if self.level == "max" and self.device.type == "cuda":
            numerics.allow_tf32_and_autotuning(self.settings.deterministic, cleanup)
            _note("TF32" if self.settings.deterministic else "TF32 and cuDNN autotuning")

    def loop(self, training: Training) -> None:
        """The last step, before the callbacks are attached."""
        if self.level == "off":
            return
        training.callbacks.append(caching.TroubleWatch(self._cached))
        if self.device.type == "cpu":
            _note("no metadata inside the network", networks.train_on_bare_tensors(training.trainer))
            _note("a folded network for validation", networks.fold_for_validation(training.evaluator))
        if self.device.type == "cuda" and loss_lag.stop_reading_each_loss(training.trainer):
            training.losses.lag = loss_lag.LAG
            _note(f"the loss is read every {loss_lag.LAG} steps")
        for engine in filter(None, (training.trainer, training.evaluator)):
            _note("a batch's metadata is split once", outputs.split_metadata_once(engine))
            _note("accuracy without metadata", outputs.score_bare_tensors(engine))
        dropped = outputs.drop_last_validation_case(training.trainer, training.evaluator)
        _note("the last validation case is let go", dropped)
        if self.device.type == "cuda" and self.level == "max":
            training.callbacks.append(numerics.CompileWhenLong())
        loaders = [engine.data_loader for engine in (training.trainer, training.evaluator) if engine]
        # A forked worker would make a heap that is written to again and again exist twice.
        if self.device.type == "cpu" and all(isinstance(each, Batches) and not each.workers for each in loaders):
            process.release_freed_memory()
            _note("freed memory is kept for the next step", process.keep_freed_memory())
