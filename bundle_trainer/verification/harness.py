"""What all proofs and trials share: running a bundle's code apart from training, and comparing what two paths give."""

import copy
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from monai.transforms import apply_transform

from bundle_trainer.bundle.config import Config
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.model.building import inside, parser_for
from bundle_trainer.tensors import bare

# Of the largest value. Half precision in a cache, or another kernel on a GPU, stays below it.
_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Call:
    inputs: list[Any]
    output: Any


class _Seen(Exception):
    """Ends a path once the network has answered."""


@contextmanager
def trial(model: Model, subject: str) -> Iterator[None]:
    """Run a block in the model's bundle, with random numbers of its own so that it changes no loss.

    A failure only ends the block. Training will meet the same one, and explains it with the case and the step.
    """
    try:
        with own_generators(), inside(model):
            yield
    except Exception:
        logging.getLogger("bundle_trainer").info("%s could not be tried.", subject, exc_info=True)


def built(config: Config, id: str, model: Model) -> Any:
    return parser_for(config, model, torch.device("cpu")).get_parsed_content(id)


def first_call(network: torch.nn.Module, run: Callable[[], object]) -> Call:
    """Return the network's first call within `run`, cut to one item. A sliding window thus costs a single window."""
    calls: list[Call] = []

    def one_item(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0][:1],) if len(inputs) == 1 else inputs

    def note(_: Any, inputs: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        calls.append(Call([*inputs, *named.values()], output))
        raise _Seen

    before, after = network.register_forward_pre_hook(one_item), network.register_forward_hook(note, with_kwargs=True)
    with before, after, torch.no_grad(), suppress(_Seen):
        run()
    if not calls:
        raise InputError("The network is not called as a whole, so `bt` cannot see what it gets.")
    return calls[0]


def differs(one: Any, other: Any) -> bool:
    """Tell whether two tensors, or two lists or mappings of them, differ by more than rounding."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() != other.keys() or any(differs(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) != len(other) or any(map(differs, one, other))
    if not (hasattr(one, "shape") and hasattr(other, "shape")):
        return type(one) is not type(other)
    one, other = bare(one).cpu().float(), bare(other).cpu().float()
    if one.shape != other.shape:
        return True
    return not torch.allclose(one, other, rtol=0, atol=_TOLERANCE * float(one.abs().max()), equal_nan=True)


def first_difference(case: Any, steps: Sequence[Any], other_case: Any, other_steps: Sequence[Any]) -> str:
    """Return the name of the first of `steps` after the last point at which both lists had the same image."""
    others = set(_signatures(other_case, other_steps))
    shared = [place for place, signature in enumerate(_signatures(case, steps), 1) if signature in others]
    parting = max(shared, default=0)
    if parting == len(steps):
        return f"last step, {step_name(steps[-1])}," if steps else "dataset"
    return step_name(steps[parting])


def _signatures(case: Any, steps: Sequence[Any]) -> Iterator[object]:
    """Yield what tells the image after each step from any other. Keeping the images would take too much memory."""
    case = copy.deepcopy(case)
    for step in steps:
        case = apply_transform(step, case)
        image = (case[0] if isinstance(case, list) else case).get("image")
        if hasattr(image, "shape"):
            yield tuple(image.shape), zlib.crc32(bare(image).detach().cpu().float().contiguous().numpy().data)
        else:
            yield None


def step_name(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)
