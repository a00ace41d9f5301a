"""Load batches, and move them to the GPU, while it computes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from bundle_trainer.tensors import bare

_END = object()


def loaded_ahead(load: Callable[[Any], Any], specs: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Load the next batch in a thread. A new thread would take GPU 0 for its own."""
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        waiting: Future[Any] | None = None
        for spec in specs:
            ready, waiting = waiting, thread.submit(load, spec)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()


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
