"""Find the real cause under MONAI's layers of exceptions, and say what to change."""

import errno
import re
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.error import URLError

import torch
from torch.utils.data import Subset

from bundle_trainer.bundle.requirements import distribution_of
from bundle_trainer.compat.monai import item_being_cached
from bundle_trainer.errors import BtError, Bug, InputError, OutOfMemory, OutOfResources, RankLost, TrainingError
from bundle_trainer.runs import Run

HOST_MEMORY = (
    "The machine ran out of memory. Lower --batch-size or --workers, or the dataset's cache_rate with --set, "
    "or ask for more memory."
)
_GPU_MEMORY = "The GPU ran out of memory. Lower --batch-size, pass --amp, or shrink the patches with --set."
_SHARED_MEMORY = (
    "/dev/shm is too small for the loader workers to pass batches through. "
    "Enlarge it (in Docker: --shm-size 8g), or pass --workers 0."
)
_PACKAGE = Path(__file__).parent
# These take the place of a library's code, and so fail as that would on what a bundle gives them.
_IN_PLACE_OF_LIBRARIES = ("compat", "components", "optimizations")


@contextmanager
def errors_of_threads() -> Iterator[None]:
    """Raise what has ended another thread. MONAI's ThreadDataLoader would take that for the end of its cases."""
    errors: list[BaseException] = []
    usual, threading.excepthook = threading.excepthook, lambda ended: errors.extend(filter(None, [ended.exc_value]))
    try:
        yield
    finally:
        threading.excepthook = usual
        if errors:
            raise errors[0]


def error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and each one that it was raised from, the innermost last."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def brief(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: " + "\n".join(line[:400] for line in lines[:4])


def _located(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    places = (f"\n  at {frame.filename.removeprefix(f'{_PACKAGE.parent}/')}:{frame.lineno}" for frame in frames[-1:])
    return brief(error) + "".join(places)


def _part_of_bt(frame: traceback.FrameSummary) -> str | None:
    path = Path(frame.filename)
    return path.relative_to(_PACKAGE).parts[0] if path.is_relative_to(_PACKAGE) else None


def own_fault(error: BaseException) -> BtError | None:
    """Return the error to show if `bt`'s own code, or one of its own imports, is what failed."""
    chain = list(error_chain(error))
    # torch's kernels and the system raise these in the frame of whoever calls them.
    if any(isinstance(each, BtError) for each in chain) or isinstance(chain[-1], RuntimeError | OSError | MemoryError):
        return None
    innermost = chain[-1]
    frames = [frame for frame in traceback.extract_tb(innermost.__traceback__) if "importlib" not in frame.filename]
    own = [frame for frame in frames if _part_of_bt(frame) not in (None, *_IN_PLACE_OF_LIBRARIES)]
    is_missing = isinstance(innermost, ModuleNotFoundError) and bool(own) and own[-1] is frames[-1]
    is_broken = any(
        importer in own and imported.name == "<module>" and str(importer.line).startswith(("import ", "from "))
        for importer, imported in pairwise(frames)
        if not _part_of_bt(imported)
    )
    if is_missing or is_broken:
        return BtError(
            f"`bt` cannot import a package that it needs. `pip check` lists those that are missing or do not fit.\n"
            f"{_located(innermost)}"
        )
    if not frames or str(frames[-1].line).startswith("raise "):  # What is raised on purpose says what is wrong.
        return None
    is_bug = frames[-1] in own or (_part_of_bt(frames[-1]) and isinstance(innermost, NameError))
    return Bug.of(_located(innermost)) if is_bug else None


def cause(error: BaseException) -> str:
    """Return in a line what lies under the layers."""
    chain = list(error_chain(error))
    ours = next((each for each in chain if isinstance(each, BtError)), own_fault(error))
    return str(ours) if ours else _resource(chain) or _need(chain) or brief(chain[-1])


def lack(error: BaseException) -> str | None:
    """Say what this machine lacks, if that is why something failed: memory, a package, a GPU or a download."""
    chain = list(error_chain(error))
    return None if own_fault(error) else _resource(chain) or _need(chain)


def case_name(dataset: Any, index: Any) -> str:
    """Name an item by its image, or else by its first text."""
    try:
        while isinstance(dataset, Subset) or isinstance(dataset.data, torch.utils.data.Dataset):
            subset = isinstance(dataset, Subset)
            dataset, index = (dataset.dataset, dataset.indices[index]) if subset else (dataset.data, index)
        item = dataset.data[index]
    except (AttributeError, LookupError, TypeError):
        return f"item {index}"
    values = [item.get("image"), *item.values()] if isinstance(item, Mapping) else [item]
    texts = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return next((text for text in texts if isinstance(text, str)), f"item {index}")


def failed_transform(error: BaseException) -> str | None:
    """Return the class of the innermost transform that failed, if one did."""
    names = re.findall(r"applying transform <(?:\w+\.)*(\w+)", " ".join(map(str, error_chain(error))))
    return names[-1] if names else None


def loading_failure(error: BaseException, cases: Sequence[str]) -> str:
    """Explain why cases could not be loaded, transformed or stacked into a batch."""
    chain = list(error_chain(error))
    if known := _resource(chain) or own_fault(error) or _need(chain):
        return str(known)
    transform = failed_transform(error)
    if not transform and len(cases) > 1 and isinstance(chain[-1], KeyError):
        return (
            f"Only some of these cases have the field {chain[-1]}: {', '.join(cases)}.\n"
            "Give it to all of them, or to none. For folders, --images leaves the further ones out."
        )
    if not transform and len(cases) > 1:
        return (
            f"These cases cannot be stacked into one batch: {', '.join(cases)}.\n{brief(chain[-1])}\n"
            "Crop or pad them to one size, or pass --batch-size 1."
        )
    return (
        f"{transform or 'Loading'} failed on {', '.join(cases)}.\n{brief(chain[-1])}\n"
        "Fix or remove that case (`bt check` finds most faults), or change the transform with --set."
    )


def _resource(chain: Sequence[BaseException]) -> str | None:
    """Recognise a lack of memory or disk, which torch mostly reports as a RuntimeError with a telling text."""
    text = " ".join(map(str, chain))
    if re.search(r"shared memory|/torch_\w+|signal: Bus error", text):
        return _SHARED_MEMORY
    if any(isinstance(each, torch.OutOfMemoryError) for each in chain) or re.search("(CUDA|MPS).*out of memory", text):
        return _GPU_MEMORY
    if any(isinstance(each, MemoryError) for each in chain) or re.search(
        "can.?n?o?t allocate mem|: Killed", text, re.I
    ):
        return HOST_MEMORY
    for each in chain:
        if isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"The disk is full ({each.strerror}). The best weights and checkpoints saved earlier are intact. "
                "Free some space, or move the run folder to a larger disk."
            )
    return None


def _need(chain: Sequence[BaseException]) -> str | None:
    """Recognise that the bundle lacks a package, a GPU or a download."""
    text = " ".join(map(str, chain))
    module = next((each.name for each in reversed(chain) if isinstance(each, ModuleNotFoundError)), None)
    named = re.findall(r"(?:No module named '|required package `)([\w.]+)['`]", text)  # The second is MONAI's wording.
    if module := module or next(iter(named), None):
        top = module.partition(".")[0]
        if top not in ("scripts", "monai", "torch", "numpy"):
            return f"The bundle needs a package that is missing: pip install {distribution_of(top)}"
    if re.search("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|deserialize object on a CUDA device", text):
        frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
        own = [f" at {frame.filename}:{frame.lineno}" for frame in frames if "/scripts/" in frame.filename]
        return f"The bundle needs CUDA{''.join(own[-1:])}, and there is none here. Run it on a machine with a GPU."
    if any(isinstance(each, URLError) for each in chain) or re.search("LocalEntryNotFound|OfflineMode", repr(chain)):
        return (
            "The bundle needs a download, which failed. Run it once where the internet can be reached. "
            "If it fetches the network's starting weights, --no-pretrained does without them."
        )
    return None


def explain(error: BaseException, run: Run, training: bool) -> BtError:
    """Return the error to show. `training` tells whether the bundle was built and had begun to train."""
    chain = list(error_chain(error))
    if ours := next((each for each in chain if isinstance(each, BtError)), None):
        return type(ours)(str(ours))
    if known := _resource(chain):
        return OutOfMemory(known) if known in (_GPU_MEMORY, HOST_MEMORY) else OutOfResources(known)
    if own := own_fault(error):
        return own
    text = " ".join(map(str, chain))
    if run.record.world_size > 1 and re.search(r"Timed out waiting|collective operation timeout|Read timeout", text):
        return TrainingError(
            f"Another rank did not answer for {run.record.settings.rank_timeout:g} s, so it probably hangs. "
            "If a step or a validation may really take that long, raise --rank-timeout."
        )
    if run.record.world_size > 1 and re.search("Connection (closed|reset) by peer|remote process exited", text):
        return RankLost("Another rank ended unexpectedly. Its own error is in the log.")
    if need := _need(chain):
        return InputError(need)
    if item := next(filter(None, map(item_being_cached, chain)), None):
        return TrainingError(loading_failure(error, [case_name(*item)]))
    if not training and isinstance(absent := chain[-1], FileNotFoundError) and absent.filename:
        return InputError(
            f"The bundle needs the file {absent.filename}, which is missing. Fetch it as the bundle's README says, "
            "or name another with --set. If it holds the author's cases, give your own with --data."
        )
    return TrainingError(_located(chain[-1])) if training else _before_training(chain[-1], text, run)


def _before_training(innermost: BaseException, text: str, run: Run) -> BtError:
    """Only a value of the bundle's own config can be corrected with `--set`."""
    built = next(iter(re.findall(r"Failed to instantiate component '([^']+)'", text)[::-1]), None)
    if built and built.startswith("bundle_trainer.runtime."):
        return TrainingError(f"Training could not start.\n{_located(innermost)}")
    if run.record.has_own_bundle and not (run.record.settings.set or run.record.forced):
        return Bug.of(f"The bundle that it planned cannot be built.\n{_located(innermost)}")
    if isinstance(innermost, SyntaxError) and str(innermost.filename).endswith(".py"):
        return TrainingError(f"The bundle's code cannot be imported.\n{brief(innermost)}")
    # MONAI's own search for a `_target_` that it cannot find names no module.
    if isinstance(innermost, ImportError) and innermost.name:
        return TrainingError(f"The bundle's code cannot be imported.\n{_located(innermost)}")
    return TrainingError(
        f"The bundle failed{f' to build {built}' if built else ' before training'}.\n{brief(innermost)}\n"
        "Correct the value with --set; `bt inspect` shows the bundle's ids."
    )
