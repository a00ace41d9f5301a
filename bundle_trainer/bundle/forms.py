"""Tell how a bundle trains when no single config with a trainer says so, and what else can be read of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import as_flags, config_file, configs_in, is_overlay, names
from bundle_trainer.bundle.dangling import completed
from bundle_trainer.bundle.discovery import possible_trainers
from bundle_trainer.bundle.merge import merge, read_mapping
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.errors import InputError

Form = Literal["config", "stages", "workflow", "auto3dseg", "inference", "no_trainer"]
_WORKFLOW = re.compile(r"^class (\w+)\([\w.]*(?:Bundle|Pythonic)Workflow\)", re.MULTILINE)
# The last two are where Auto3DSeg's templates save theirs.
_WEIGHTS = ("models/model.pt", "model/model.pt", "model_fold*/best_metric_model.pt")


class InStages(InputError):
    """The bundle has no train.json, so the user must choose. Each stage is the files to merge for it."""

    def __init__(self, root: Path, stages: Sequence[Sequence[Path]]) -> None:
        own_files = [files[-1] for files in stages]
        choices = ", or with ".join(as_flags(root, files) for files in stages)
        if all(file.stem.startswith("train") for file in own_files):
            super().__init__(f"{root.name} trains in stages: {names(own_files)}. Choose one with {choices}")
        else:
            super().__init__(f"{root.name} has no train.json, but trains in {names(own_files)}. Start with {choices}")
        self.stages = stages


class Unsupported(InputError):
    """There is no trainer for `bt` to steer. `files` are the configs that tell most about the bundle."""

    def __init__(self, form: Form, files: Sequence[Path], message: str) -> None:
        super().__init__(message)
        self.form = form
        self.files = files


def default_config(root: Path) -> Path:
    """Return the config to train with when the user names none."""
    if train := config_file(root, "train"):
        return train
    if stages := _stages(root):
        raise InStages(root, stages)
    raise unsupported(root)


def may_have_trainer(root: Path, config: Config) -> bool:
    """Tell whether there is anything in a config for `--id trainer=ID` to name."""
    workflows = _workflows(root)
    return any(config.kind(id) not in workflows for id in possible_trainers(config))


def unsupported(root: Path, tried: Sequence[Path] = ()) -> InputError:
    """Return the error for a bundle that has no config to train with, or in whose `tried` configs is no trainer."""
    configs = configs_in(root / "configs")
    if with_trainer := [file for file in configs if tried and file not in tried and _has_trainer(root, file)]:
        message = f"There is no trainer in {names(tried)}. The bundle has one in {names(with_trainer)}: use --config."
        return Unsupported("no_trainer", tried, message)
    parameters = config_file(root, "hyper_parameters")
    inference = config_file(root, "inference")
    if workflow := next(iter(_workflows(root).values()), None):
        return Unsupported(
            "workflow",
            tried or [file for file in (parameters or inference,) if file],
            f"{root.name} runs the Python workflow in {workflow.relative_to(root)}. That form is not supported, "
            "because `bt` needs a trainer that a config builds. Start it with `python -m monai.bundle run_workflow`.",
        )
    if parameters and _is_auto3dseg(root):
        return Unsupported(
            "auto3dseg",
            tried or [file for file in configs if not file.stem.endswith("_search")],
            f"{root.name} is an Auto3DSeg algorithm template, which trains in scripts/train.py. That form is not "
            "supported, because `bt` needs a trainer that a config builds. Run it with MONAI's AutoRunner.",
        )
    if not (configs or tried or (root / "configs" / "metadata.json").exists()):
        return InputError(
            f"{root} is not a MONAI bundle: it has no configs/train.json. Give the folder above configs/."
        )
    remedy = "Write a configs/train.json with a MONAI trainer. `bt new seg3d DIR` makes an example."
    if inference and list(tried) in ([], [inference]):
        message = f"{root.name} is for inference only: none of its configs ({names(configs)}) has a trainer."
        return Unsupported("inference", [inference], f"{message} {remedy}")
    message = f"{root.name} has no trainer in its configs ({names(tried or configs)})."
    return Unsupported("no_trainer", tried, f"{message} A loop in Python is not supported. {remedy}")


def _stages(root: Path) -> list[list[Path]]:
    configs = [file for file in configs_in(root / "configs") if not is_overlay(file)]
    with_trainer = [file for file in configs if _has_trainer(root, file)]
    stages = [completed(root, [file]) or [file] for file in with_trainer]
    # A later stage may only change some values of an earlier one, and so have no trainer of its own.
    taken = {file for files in stages for file in files}
    amendments = [file for file in configs if with_trainer and file.stem.startswith("train") and file not in taken]
    stages += filter(None, (completed(root, [file]) for file in amendments))
    return sorted(stages, key=len)


def _has_trainer(root: Path, file: Path) -> bool:
    try:
        return not is_overlay(file) and may_have_trainer(root, Config(read_mapping(file)))
    except InputError:
        if file.stem.startswith("train"):
            raise
        return False


def _workflows(root: Path) -> dict[str, Path]:
    """Return the file of each workflow class in the bundle's scripts."""
    files = [file for file in sorted(root.glob("scripts/*.py")) if file.is_file()]
    return {name: file for file in files for name in _WORKFLOW.findall(file.read_text(errors="replace"))}


def _is_auto3dseg(root: Path) -> bool:
    """Some templates keep their network and transforms in the script, so any one of these is enough."""
    signs = ("scripts/algo.py", "scripts/segmenter.py", "configs/network.yaml", "configs/transforms_train.yaml")
    return (root / "scripts" / "train.py").is_file() and any((root / sign).is_file() for sign in signs)


@dataclass(frozen=True)
class Outline:
    root: Path
    config: Config
    migrations: tuple[str, ...]

    @classmethod
    def read(cls, root: Path, files: Sequence[Path], overrides: Mapping[str, Any]) -> Self:
        config, overridden, migrations = merge(files, overrides, root)
        if "bundle_root" not in overridden:
            config["bundle_root"] = code.literal(str(root))
        return cls(root, config, migrations)

    @property
    def network(self) -> str | None:
        """The id of the network."""
        return self._outermost("network") or self._outermost("network_def")

    @property
    def epochs(self) -> int | None:
        return self._number("max_epochs") or self._number("num_epochs")

    @property
    def inputs(self) -> dict[str, dict[str, Any]]:
        """The network's input, in the form that a bundle's metadata gives it."""
        known = {
            "modality": self._value("modality"),
            "num_channels": self.network and head.size(self.config, self.network, head.INPUTS),
            "spatial_shape": self._value("roi_size"),
        }
        described = {name: value for name, value in known.items() if value}
        return {"image": described} if described else {}

    @property
    def classes(self) -> list[str]:
        count = head.size(self.config, self.network, head.OUTPUTS) if self.network else None
        names = self._value("class_names")
        if isinstance(names, list) and count in (len(names), len(names) + 1):
            return [*(["background"] if count > len(names) else []), *map(str, names)]
        return list(head.output_names({}, count))

    @property
    def weights(self) -> Path | None:
        return next((file for pattern in _WEIGHTS for file in sorted(self.root.glob(pattern))), None)

    def missing_packages(self) -> list[str]:
        return missing_packages(self.root, self.config, *self.config.content)

    def _outermost(self, name: str) -> str | None:
        ids = [id for id, _ in self.config.walk() if id.rpartition("#")[2] == name]
        return min(ids, key=lambda id: id.count("#"), default=None)

    def _value(self, name: str) -> Any:
        id = self._outermost(name)
        return self.config.value(id) if id else None

    def _number(self, name: str) -> int | None:
        value = self._value(name)
        return value if isinstance(value, int) else None
