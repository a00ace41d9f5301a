"""Fit the config to the device and to the number of processes."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from bundle_trainer.bundle.config import off_cuda
from bundle_trainer.errors import InputError
from bundle_trainer.plan.draft import DEVICE, Change, Draft, warning

_OWN_SETUP = re.compile(r"\$.*\b(init_process_group|destroy_process_group|cuda\.set_device)\(", re.DOTALL)
_PINNED_DDP = re.compile(r"\b(device_ids\s*=\s*)\[[^\]]*\]")
_DEVICE_LIST = re.compile(r"\w*devices|device_list")
_PARTITION = re.compile(r"partition_dataset\(\s*(?:data\s*=\s*)?(@[\w:]+)")
_PER_RANK = re.compile(r"get_rank\(|['\"]RANK['\"]")
_STREAMS = re.compile(r"\w*IterableDataset|ShuffleBuffer|GridPatchDataset")
_REPORTERS = re.compile(r"StatsHandler|TensorBoard\w+Handler|MLFlowHandler|LogfileHandler|ClearML\w*Handler")


def expects_process_group(draft: Draft) -> bool:
    """Tell whether the bundle's config is written for several processes, whatever their number now."""
    return any(isinstance(node, str) and _OWN_SETUP.match(node) for _, node in draft.bundle.config.walk())


def _lists_devices(id: str, value: object) -> bool:
    """Tell whether a trainer takes a list of devices, as one does that spreads itself with DataParallel."""
    if isinstance(value, str) and value.startswith("$"):
        with suppress(SyntaxError):
            if isinstance(
                ast.parse(re.sub("[@#:]+(?=\\w)", "_", value[1:]), mode="eval").body, ast.List | ast.ListComp
            ):
                return True
    return isinstance(value, list) or bool(_DEVICE_LIST.fullmatch(id.rpartition("#")[2]))


def set_device(draft: Draft) -> Iterator[Change]:
    """Replace the bundle's choice of device, which may name CUDA outright or count it from the global rank."""
    config, used = draft.config, draft.used()
    named = {config.source(f"{engine}#device") for engine in draft.ids.engines if f"{engine}#device" in config}
    named |= {id for id in used if id == "device" or re.fullmatch(r"cuda(:\d+)?", str(config[id])[:9])}
    devices = {id: f"$[@{DEVICE}]" if _lists_devices(id, config[id]) else f"@{DEVICE}" for id in sorted(named)}
    for id in used:
        if id not in named and (moved := off_cuda(config[id], DEVICE)) != config[id]:
            devices[id] = moved
    yield Change(f"train on {draft.compute}", devices)

    statements = [step for id in ("initialize", draft.ids.run, "finalize") for step in config.steps(id)]
    if setup := [step for step in statements if _OWN_SETUP.match(str(config[step]))]:
        yield Change("`bt` opens and closes the process group", dict.fromkeys(setup, "$None"))
    if draft.compute.device != "cuda":
        edits: dict[str, object] = {}
        for id in used:
            if config.kind(id) == "DistributedDataParallel":
                edits |= {f"{id}#{name}": None for name in ("device_ids", "output_device") if name in config[id]}
            elif isinstance(config.get(id), str) and _PINNED_DDP.search(config[id]):
                edits[id] = _PINNED_DDP.sub(r"\1None", config[id])
        if edits:
            yield Change("DistributedDataParallel takes no device ids on the CPU", edits)


def distribute(draft: Draft) -> Iterator[Change]:
    """Give each rank its share of the cases. The worker wraps the networks and shares out the validation."""
    config, ids = draft.config, draft.ids
    if draft.compute.world_size == 1:
        return
    for slot in filter(None, (ids.train_data, ids.val_data)):
        source = config.source(slot)
        if not any(isinstance(config[id], str) and _PER_RANK.search(config[id]) for id in config.reachable(source)):
            continue
        if not (whole := _PARTITION.search(str(config[source]))):
            raise InputError(f"`{source}` divides the cases among ranks in its own way. Give them with --data.")
        yield Change("a sampler divides the cases, anew in each epoch", {source: whole[1]})

    loader = ids.train_loader
    if _STREAMS.fullmatch(config.kind(config.source(f"{loader}#dataset")) or ""):
        raise InputError("The bundle streams its data, and `bt` cannot divide a stream among ranks. Use one device.")
    if (
        loader
        and config.kind(loader)
        and not any(config.get(f"{loader}#{name}") for name in ("sampler", "batch_sampler"))
    ):
        sampler = {
            "_target_": "DistributedSampler",
            "dataset": f"@{loader}#dataset",
            "shuffle": config.get(f"{loader}#shuffle", False),
        }
        yield Change("each rank trains on its share", {f"{loader}#sampler": sampler, f"{loader}#shuffle": False})
    if "DistributedSampler" in str(config.get(config.source(f"{ids.val_loader}#sampler"))):
        yield Change("each validation case counts once, without padding", {f"{ids.val_loader}#sampler": None})

    if draft.bundle.overlay is None and not expects_process_group(draft):
        in_lists = [id for id in draft.components() if isinstance(config[id.rpartition("#")[0]], list)]
        reporters = [id for id in in_lists if _REPORTERS.fullmatch(config.kind(id) or "")]
        if edits := {
            f"{id}#_disabled_": "$torch.distributed.get_rank() > 0"
            + (f" or str({_code(config[id]['_disabled_'])}).lower() == 'true'" if "_disabled_" in config[id] else "")
            for id in reporters
        }:
            yield Change("only rank 0 reports", edits)


def _code(value: object) -> str:
    return value.removeprefix("$") if isinstance(value, str) and value.startswith(("$", "@")) else repr(value)


def check_precision(draft: Draft) -> Iterator[Change]:
    """Say which of the compute options will not take effect."""
    settings, device = draft.settings, draft.compute.device
    if settings.amp or settings.amp_dtype:
        if draft.config.kind(draft.ids.trainer) == "GanTrainer":
            yield warning("--amp has no effect: MONAI's GanTrainer always computes in float32.")
        elif device == "mps" or (device == "cpu" and settings.amp_dtype != "bfloat16"):
            yield warning("--amp has no effect: float16 needs CUDA. On the CPU, --amp-dtype bfloat16 is possible.")
    if settings.non_blocking and device != "cuda":
        yield warning("--non-blocking has no effect without CUDA.")
    if settings.channels_last and device == "cpu":
        yield warning("With --channels-last, the CPU computes 3D batch normalisation less exactly.")
