"""Leave the metadata out of the training batches, where nothing can read it."""

from collections.abc import Iterator
from typing import Any

import torch
from monai.data import list_data_collate
from monai.engines import default_prepare_batch
from monai.inferers import SimpleInferer
from monai.transforms import Activationsd, AsDiscreted, EnsureTyped

from bundle_trainer.compat.monai import postprocessing_of, takes_own_step
from bundle_trainer.compat.torch import has_forward_hooks, leaves_of
from bundle_trainer.components.parts import unwrap
from bundle_trainer.quick.bare_steps import bare_steps
from bundle_trainer.tensors import bare
from bundle_trainer.worker.cache.dataset import CachedDataset
from bundle_trainer.worker.cache.prefix import steps_within
from bundle_trainer.worker.seeding import own_generators
from bundle_trainer.worker.speed.common.watchers import has_only_known_watchers
from bundle_trainer.worker.speed.unit import Feed, Unit

_TRIALS = 3


def nothing_reads_metadata(trainer: Any) -> bool:
    if not has_only_known_watchers(trainer) or not takes_own_step(trainer):
        return False
    network, ending = unwrap(trainer.network), steps_within(postprocessing_of(trainer))
    return (
        trainer.prepare_batch is default_prepare_batch
        and type(trainer.inferer) is SimpleInferer
        and all(type(step) in (Activationsd, AsDiscreted, EnsureTyped) for step in ending)
        and not any(any(getattr(step, "other", ())) for step in ending)
        and all(map(_is_from_libraries, (network, trainer.loss_function)))
        and not any(map(has_forward_hooks, network.modules()))
    )


def _is_from_libraries(module: Any) -> bool:
    own = ("monai.", "torch.", "bundle_trainer.quick.")
    return isinstance(module, torch.nn.Module) and all(
        type(each).__module__.startswith(own) for each in module.modules()
    )


def drop_metadata(cached: CachedDataset) -> bool:
    """Let a dataset give bare tensors, if its random transforms allow that, and a trial gives equal voxels."""
    steps = bare_steps(cached.rest)
    for seed in range(_TRIALS if steps is not None else 0):
        cached.bare_steps = None
        try:
            expected = _drawn(cached, seed)
            cached.bare_steps = steps
            torch.testing.assert_close(_drawn(cached, seed), expected, rtol=0, atol=0, equal_nan=True)
        except Exception:  # If the case is at fault, training meets the same error, and explains it.
            cached.bare_steps = None
            break
    return cached.bare_steps is not None


def _drawn(cached: CachedDataset, seed: int) -> list[torch.Tensor]:
    with own_generators():
        torch.default_generator.manual_seed(seed)
        cached.transform.set_random_state(seed)
        return [bare(each) for each in leaves_of(cached[0]) if isinstance(each, torch.Tensor)]


class BatchesWithoutMetadata(Unit[Feed]):
    def apply(self, feed: Feed) -> Iterator[str]:
        dataset, context = feed.supply.dataset, feed.context
        if feed.engine is not context.trainer or context.has_own_callbacks or not isinstance(dataset, CachedDataset):
            return
        is_free = feed.loader.collate_fn is list_data_collate and nothing_reads_metadata(context.trainer)
        if is_free and drop_metadata(dataset):
            yield "training batches without metadata"
