"""Find a bundle's trainer, data, network and epochs by following references from its run id."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError, suggest

USUAL_RUN_IDS = ("run", "training")
_WRAPPED = ("data", "dataset")


class PartNotFound(InputError):
    """Following references did not lead to a part that every run needs."""


@dataclass(frozen=True)
class Ids:
    """Where the parts of a bundle are. `--id NAME=ID` names any of them by hand."""

    run: str
    trainer: str
    evaluator: str | None
    network: str
    epochs: str | None
    train_loader: str | None
    train_data: str | None
    val_loader: str | None
    val_data: str | None
    optimizers: tuple[str, ...]
    savers: tuple[str, ...]

    @property
    def engines(self) -> list[str]:
        return [self.trainer, self.evaluator] if self.evaluator else [self.trainer]


def discover(config: Config, named: Mapping[str, str] | None = None) -> Ids:
    """Return the bundle's ids. Those in `named` are taken as given."""
    given = _checked(config, named or {})
    run = given.get("run") or _run_id(config, given.get("trainer"))
    trainer = config.source(given["trainer"]) if "trainer" in given else _trainer(config, run)
    if not trainer:
        raise _not_found("trainer", f"`{run}` calls run() on no component that has a train_data_loader")
    built = config.components(trainer, run)
    evaluators = [id for id in built if "val_data_loader" in config[id]]
    evaluator = given.get("evaluator") or _validated_by(config, built) or next(iter(evaluators), None)
    savers = tuple(id for id in built if "save_dict" in config[id])
    train_loader = given.get("train_loader") or _argument(config, trainer, "train_data_loader")
    val_loader = given.get("val_loader") or _argument(config, evaluator, "val_data_loader")
    return Ids(
        run=run,
        trainer=trainer,
        evaluator=evaluator,
        network=given.get("network") or _network(config, trainer, savers),
        epochs=given.get("epochs") or _argument(config, trainer, "max_epochs"),
        train_loader=train_loader,
        train_data=given.get("train_data") or data_slot(config, train_loader),
        val_loader=val_loader,
        val_data=given.get("val_data") or data_slot(config, val_loader),
        optimizers=(given["optimizers"],) if "optimizers" in given else _optimizers(config, trainer),
        savers=(given["savers"],) if "savers" in given else savers,
    )


def possible_trainers(config: Config) -> list[str]:
    """Return the ids that are a trainer, or that only running the bundle's code could tell from one."""
    nodes = dict(config.walk())
    found = [id for id, node in nodes.items() if isinstance(node, dict) and "train_data_loader" in node]
    found += [id for id in nodes if (config.kind(id) or "").endswith("Trainer")]
    called = [id for node in nodes.values() for id in code.run_called_on(node)]
    for id in map(config.source, called):
        evaluates = f"{id}#val_data_loader" in config or re.search("eval|infer|valid", id)
        if id in config and not evaluates:
            found.append(id)
    return list(dict.fromkeys(found))


def _checked(config: Config, named: Mapping[str, str]) -> dict[str, str]:
    names = [field.name for field in fields(Ids)]
    given = {name.replace("-", "_"): code.normal_id(id) for name, id in named.items()}
    for name, id in given.items():
        if name not in names:
            raise InputError(f"--id {name}: a bundle has no such part. {suggest(name, names)}")
        if not id or id not in config:
            hint = suggest(id, [known for known, _ in config.walk() if known])
            raise InputError(f"--id {name}={id}: the bundle has no such id. {hint}")
    return given


def _not_found(part: str, reason: str) -> PartNotFound:
    return PartNotFound(f"The bundle's {part} was not found: {reason}. Name its id with --id {part}=ID.")


def _run_id(config: Config, trainer: str | None) -> str:
    usual = [id for id in USUAL_RUN_IDS if id in config]
    for id in usual + [id for id in config.content if isinstance(config[id], list | str)]:
        if _trainer(config, id) or (trainer and trainer in config.reachable(id) and id in usual):
            return id
    if usual:
        return usual[0]
    trainers = [trainer] if trainer else possible_trainers(config)
    if not trainers or any(config.source(id) in trainers for _, node in config.walk() for id in code.references(node)):
        raise _not_found("run", "no id calls run() on a trainer")
    start = code.call_on(trainers[0], "run")
    raise PartNotFound(f'Nothing starts the trainer. Add this to the config: "run": ["{start}"]')


def _trainer(config: Config, run: str) -> str | None:
    for id in config.reachable(run):
        for called in map(config.source, code.run_called_on(config[id])):
            if _argument(config, called, "train_data_loader"):
                return called
    return None


def _argument(config: Config, component: str | None, name: str) -> str | None:
    """Return where a component's argument is written."""
    return config.source(f"{component}#{name}") if component and config.get(f"{component}#{name}") is not None else None


def _validated_by(config: Config, built: list[str]) -> str | None:
    validators = (_argument(config, id, "validator") for id in built)
    return next((id for id in validators if id and config.kind(id)), None)


def _network(config: Config, trainer: str, savers: tuple[str, ...]) -> str:
    """Return the network that the bundle saves, else the one that it trains."""
    trained = [id for name in ("network", "g_network") if (id := _argument(config, trainer, name))]
    saved = [
        config.source(f"{mapping}#{key}")
        for saver in savers
        if isinstance(config[mapping := config.source(f"{saver}#save_dict")], dict)
        for key in config[mapping]
    ]
    optimized = config.reachable(*_optimizers(config, trainer))
    candidates = [id for id in trained if id in saved] + [id for id in saved if id in optimized] + trained
    if networks := [id for id in candidates if not _argument(config, id, "params")]:
        return networks[0]
    raise _not_found("network", f"`{trainer}` has no `network`, and no saver names one")


def _optimizers(config: Config, trainer: str) -> tuple[str, ...]:
    arguments = config[trainer] if config.kind(trainer) else {}
    return tuple(
        dict.fromkeys(id for key in arguments if "optimizer" in key if (id := _argument(config, trainer, key)))
    )


def data_slot(config: Config, loader: str | None) -> str | None:
    """Return the id that takes the list of cases: a dataset's `data`, or the dataset itself if it has none."""
    dataset = _argument(config, loader, "dataset")
    seen = set()
    while dataset and config.kind(dataset) and dataset not in seen:
        seen.add(dataset)
        name = next((name for name in _WRAPPED if name in config[dataset]), None)
        if name is None:
            return dataset
        inner = config.source(f"{dataset}#{name}")
        if not any(key in config[inner] for key in (*_WRAPPED, "transform") if config.kind(inner)):
            return _shared_list(config, f"{dataset}#{name}")
        dataset = inner
    return _shared_list(config, dataset, required=True) if dataset else None


def _shared_list(config: Config, id: str, required: bool = False) -> str | None:
    """Where an expression combines several datasets over one list of cases, as in registration, return that list."""
    inner = [
        each for each in config.components(*code.references(config[config.source(id)])) if "transform" in config[each]
    ]
    lists = {_argument(config, each, "data") for each in inner}
    if len(lists) == 1 and None not in lists:
        return lists.pop()
    return None if required else id
