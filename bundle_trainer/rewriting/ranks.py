"""Fit the config to the device and to the number of processes."""

import re
from collections.abc import Iterator

from bundle_trainer.bundle import code
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import DEVICE, Change, Draft, warning

_DEVICE_LIST = re.compile(r"\w*devices|device_list")
_STREAMS = re.compile(r"\w*IterableDataset|ShuffleBuffer|GridPatchDataset")
_REPORTERS = re.compile(r"StatsHandler|TensorBoard\w+Handler|MLFlowHandler|LogfileHandler|ClearML\w*Handler")


def expects_process_group(draft: Draft) -> bool:
    """Tell whether the bundle's config is written for several processes, whatever their number now."""
    return any(code.manages_processes(node) for _, node in draft.bundle.config.walk())


def _lists_devices(id: str, value: object) -> bool:
    """Tell whether a trainer takes a list of devices, as one does that spreads itself with DataParallel."""
    return isinstance(value, list) or code.is_list(value) or bool(_DEVICE_LIST.fullmatch(id.rpartition("#")[2]))


def set_device(draft: Draft) -> Iterator[Change]:
    """Replace the bundle's choice of device, which may name CUDA outright or count it from the global rank."""
    config, used = draft.config, draft.used()
    named = {config.source(f"{engine}#device") for engine in draft.ids.engines if f"{engine}#device" in config}
    named |= {id for id in used if id == "device" or re.fullmatch(r"cuda(:\d+)?", str(config[id])[:9])}
    devices = {
        id: code.list_of(DEVICE) if _lists_devices(id, config[id]) else code.reference(DEVICE) for id in sorted(named)
    }
    for id in used:
        moved = code.moved_off_cuda(config[id], DEVICE)
        if id not in named and moved != config[id]:
            devices[id] = moved
    yield Change(f"train on {draft.compute}", devices)

    if setup := [step for step in draft.statements() if code.manages_processes(config[step])]:
        yield Change("`bt` opens and closes the process group", dict.fromkeys(setup, code.NOTHING))
    if draft.compute.device != "cuda":
        edits: dict[str, object] = {}
        for id in used:
            if config.kind(id) == "DistributedDataParallel":
                edits |= {f"{id}#{name}": None for name in ("device_ids", "output_device") if name in config[id]}
            elif isinstance(config.get(id), str) and code.without_device_ids(config[id]) != config[id]:
                edits[id] = code.without_device_ids(config[id])
        if edits:
            yield Change("DistributedDataParallel takes no device ids on the CPU", edits)


def distribute(draft: Draft) -> Iterator[Change]:
    """Give each rank its share of the cases. The worker wraps the networks and shares out the validation."""
    if draft.compute.world_size == 1:
        return
    yield from _undo_partitions(draft)
    yield from _set_samplers(draft)
    if draft.bundle.overlay is None and not expects_process_group(draft):
        yield from _quieten_other_ranks(draft)


def _undo_partitions(draft: Draft) -> Iterator[Change]:
    config = draft.config
    for slot in filter(None, (draft.ids.train_data, draft.ids.val_data)):
        source = config.source(slot)
        if not any(code.depends_on_rank(config[id]) for id in config.reachable(source)):
            continue
        whole = code.partitioned(config[source])
        if not whole:
            raise InputError(f"`{source}` divides the cases among ranks in its own way. Give them with --data.")
        yield Change("a sampler divides the cases, anew in each epoch", {source: whole})


def _set_samplers(draft: Draft) -> Iterator[Change]:
    config, loader, val_loader = draft.config, draft.ids.train_loader, draft.ids.val_loader
    if _STREAMS.fullmatch(config.kind(config.source(f"{loader}#dataset")) or ""):
        raise InputError("The bundle streams its data, and `bt` cannot divide a stream among ranks. Use one device.")
    has_sampler = any(config.get(f"{loader}#{name}") for name in ("sampler", "batch_sampler"))
    if loader and config.kind(loader) and not has_sampler:
        sampler = {
            "_target_": "DistributedSampler",
            "dataset": code.reference(f"{loader}#dataset"),
            "shuffle": config.get(f"{loader}#shuffle", False),
        }
        yield Change("each rank trains on its share", {f"{loader}#sampler": sampler, f"{loader}#shuffle": False})
    if "DistributedSampler" in str(config.get(config.source(f"{val_loader}#sampler"))):
        yield Change("each validation case counts once, without padding", {f"{val_loader}#sampler": None})


def _quieten_other_ranks(draft: Draft) -> Iterator[Change]:
    config, edits = draft.config, {}
    for id in draft.components():
        in_list = isinstance(config[id.rpartition("#")[0]], list)
        if in_list and _REPORTERS.fullmatch(config.kind(id) or ""):
            disabled = f"{id}#_disabled_"
            edits[disabled] = code.off_rank_zero_or(config[disabled]) if disabled in config else code.OFF_RANK_ZERO
    if edits:
        yield Change("only rank 0 reports", edits)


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
