"""Apply `--epochs`, `--batch-size`, `--lr` and `--no-pretrained` where the bundle defines each, and check `--set`."""

from collections.abc import Iterator

from bundle_trainer.bundle import code
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change, Draft, warning

_SCHEDULE_LENGTHS = ("T_max", "total_iters", "t_total", "total_steps", "max_epochs", "epochs")
_SCHEDULE_POINTS = ("milestones", "step_size", "T_0", "warmup_epochs")


def schedulers(draft: Draft) -> list[str]:
    """Return the components that steer one of the trainer's optimizers."""
    config = draft.config
    return [
        id
        for id in draft.components()
        if id != draft.ids.trainer and config.source(f"{id}#optimizer") in draft.ids.optimizers
    ]


def set_epochs(draft: Draft) -> Iterator[Change]:
    """Set the variable behind `max_epochs`, so that a schedule that shares it follows."""
    config, source, epochs = draft.config, draft.ids.epochs, draft.settings.epochs
    if not (epochs or draft.settings.time_limit):
        return
    if source is None:
        raise InputError("The trainer has no max_epochs. Name the id that holds the epochs with --id epochs=ID.")
    if config.get("useful_samples") is not None and not isinstance(config.value("useful_samples"), int | float):
        raise InputError(
            f"useful_samples cannot be {config['useful_samples']!r}. Give a number, or null for no ceiling."
        )
    before = config.value(source)
    for scheduler in schedulers(draft):
        if source in config.reachable(scheduler, stop=draft.ids.optimizers):
            continue
        lengths = [f"{scheduler}#{name}" for name in _SCHEDULE_LENGTHS if name in config[scheduler]]
        if same := [id for id in lengths if before is not None and config.value(id) == before]:
            yield Change("the schedule is as long as the run", dict.fromkeys(same, code.reference(source)))
            continue
        lengths = lengths or _points(draft, scheduler, before)
        if lengths and epochs != before:
            yield warning(
                f"The schedule `{scheduler}` has a length of its own, which does not follow the number of epochs. "
                f"Change it with --set '{lengths[0]}=N'."
            )
    if epochs:
        yield Change(f"--epochs {epochs}", {source: epochs})


def _points(draft: Draft, scheduler: str, epochs: object) -> list[str]:
    """Return a schedule's fixed turning points. One beyond the bundle's own last epoch never comes, or counts steps."""
    points = []
    for id in (f"{scheduler}#{name}" for name in _SCHEDULE_POINTS):
        value = draft.config.value(id)
        numbers = value if isinstance(value, list) else [value]
        if isinstance(epochs, int) and any(isinstance(number, int) and number < epochs for number in numbers):
            points.append(id)
    return points


def set_batch_size(draft: Draft) -> Iterator[Change]:
    config, loader, size = draft.config, draft.ids.train_loader, draft.settings.batch_size
    if size is None:
        return
    sampler = config.source(f"{loader}#batch_sampler")
    owner = sampler if config.get(sampler) else loader
    if not (owner and config.kind(owner)) or (owner == sampler and "batch_size" not in config[owner]):
        raise InputError(
            f"--batch-size cannot be applied, because `{owner}` forms the batches in its own way. "
            "Set the id that it takes its size from with --set."
        )
    if size == "auto":
        yield Change("--batch-size auto: trial steps will find the size, which is the bundle's own until then")
        return
    yield Change(f"--batch-size {size}", {config.source(f"{owner}#batch_size"): size})


def set_lr(draft: Draft) -> Iterator[Change]:
    config, lr, optimizers = draft.config, draft.settings.lr, draft.ids.optimizers
    if lr is None:
        return
    if not optimizers or not all(config.kind(id) for id in optimizers):
        raise InputError(
            "--lr cannot be applied, because the trainer's optimizer is not a component with a `_target_`. "
            "Set the id that it takes its rate from with --set."
        )
    rates = [config.source(f"{id}#lr") for id in optimizers]
    # A one-cycle or cyclic schedule ignores the optimizer's rate.
    rates += [config.source(f"{id}#max_lr") for id in schedulers(draft) if "max_lr" in config[id]]
    yield Change(f"--lr {lr:g}", dict.fromkeys(rates, lr))
    if len(optimizers) > 1:
        each = " ".join(f"--set '{id}#lr=RATE'" for id in optimizers)
        yield warning(f"--lr sets all of {', '.join(optimizers)}. To give each its own rate, drop it for {each}.")
    for id in optimizers:
        groups = config.get(config.source(f"{id}#params"))
        if code.sets_learning_rate(groups) and set(rates).isdisjoint(code.references_within(groups)):
            yield warning(f"Parameter groups of `{id}` have rates of their own, which --lr does not change.")


def forgo_pretraining(draft: Draft) -> Iterator[Change]:
    """With `--no-pretrained`, keep a network from downloading weights of its own."""
    if draft.settings.pretrained:
        return
    config = draft.config
    switches = [f"{id}#pretrained" for id in config.components(draft.ids.network)]
    if switched_on := [id for id in switches if config.value(id) is True]:
        yield Change("--no-pretrained", dict.fromkeys(switched_on, False))
    network = config.reachable(draft.ids.network)
    if urls := [id for id in network if id.endswith("#pretrained_url") and config[id]]:
        yield Change("--no-pretrained", dict.fromkeys(urls))
    for id in draft.used():
        if code.weights_loaded_into(config[id]) in network:
            yield Change("--no-pretrained", {id: code.NOTHING})


def check_effect(draft: Draft) -> Iterator[Change]:
    """Warn of each `--set` that the planned config does not use, or has replaced."""
    used, before = set(draft.used()), draft.bundle.config
    for given, id in draft.config.overridden.items():
        if id not in used:
            if given != "bundle_root" and not (given == "useful_samples" and draft.settings.time_limit):
                yield warning(f"--set {given} has no effect: nothing in this run uses it.")
            continue
        wanted, planned = before.get(before.overridden[given]), draft.config[id]
        if planned != wanted and not isinstance(planned, list | dict) and not code.builds_on(planned, wanted):
            yield warning(f"--set {given} has no effect: another option, or `bt` itself, decides that value.")
