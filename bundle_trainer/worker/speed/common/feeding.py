"""Fit the loader's workers to the machine, and move batches to the GPU while it computes."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bundle_trainer.tensors import bare

_MOST_WORKERS = 8
_END = object()


def fitted_workers(own: int, device: str, cores: int) -> int:
    """Return the workers for a rank with `cores` cores, where the bundle asks for `own`."""
    if not own:
        return 0  # The bundle's transforms may work on the GPU, which a forked worker cannot.
    if device == "cpu":
        # The network uses every core, so a worker only takes turns with it, and pays for forking and copying.
        return min(own, cores // 6)
    return max(1, min(max(own, _MOST_WORKERS), cores - 1))


def sent_ahead(batches: Iterable[tuple[Any, Any]], device: torch.device) -> Iterator[tuple[Any, Any]]:
    """Copy the next batch's image and label on a stream of their own, while the device works on this one."""
    backend = torch.get_device_module(device)
    side = backend.Stream()
    waiting: Any = _END
    sent: list[torch.Tensor] = []

    def release() -> Any:
        backend.current_stream().wait_stream(side)
        for tensor in sent:
            if tensor.is_cuda:  # Its memory must not be handed out again while the main stream reads it.
                bare(tensor).record_stream(backend.current_stream())
        return waiting

    for tag, batch in batches:
        ready: Any = waiting if waiting is _END else release()
        keys = [key for key in ("image", "label") if isinstance(batch, dict) and torch.is_tensor(batch.get(key))]
        with backend.stream(side):
            sent = [batch[key].to(device, non_blocking=True) for key in keys]
        waiting = tag, batch | dict(zip(keys, sent, strict=True)) if keys else batch
        if ready is not _END:
            yield ready
    if waiting is not _END:
        yield release()
