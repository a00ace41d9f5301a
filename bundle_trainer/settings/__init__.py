"""The options of a run, validated in one place whether they come from flags, a YAML file or Python."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from bundle_trainer.errors import InputError, suggest
from bundle_trainer.settings.callback_specs import spelled
from bundle_trainer.settings.file import TextLoader as TextLoader
from bundle_trainer.settings.file import read_file

ENVIRONMENT = {"seed": "BT_SEED", "deterministic": "BT_DETERMINISTIC"}
DEFAULT_VAL_SPLIT = 0.2
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("give a duration with its unit, such as 90s, 10m, 2h or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))


def _config_file(name: Any) -> Any:
    """`Path` would drop the `./` that tells the user's own file from the bundle's of that name."""
    return Path(name).absolute() if isinstance(name, str) and name.startswith(("./", "../")) else name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _assignments(value: Any) -> Any:
    """Turn `NAME=VALUE` texts into a mapping."""
    if isinstance(value, dict):
        return value
    items = _listed(value)
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and "=" in item for item in items):
        raise ValueError("write each one as NAME=VALUE")
    return {name.strip(): text for name, _, text in (item.partition("=") for item in items)}


def _label_map(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [part for part in value.split(",") if part.strip()]
    mapping = _assignments(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("map each value once")
    return mapping


def _classes(value: Any) -> Any:
    if isinstance(value, str) and value.strip() != "auto":
        value = int(value) if value.strip().isdecimal() else value.split(",")
    if isinstance(value, list | tuple):
        value = tuple(str(name).strip() for name in value)
        if not value or not all(value) or len({name.casefold() for name in value}) < len(value):
            raise ValueError("name each class once, such as liver,tumour")
    elif value not in (None, "auto") and not (isinstance(value, int) and value >= 2):
        raise ValueError("give `auto`, the names, or a number of at least 2, which counts the background")
    return value


def _channels(value: Any) -> Any:
    if value not in (None, "auto") and not (str(value).isdecimal() and int(value)):
        raise ValueError("give `auto` or a number of at least 1")
    return value


def _keys(value: Any) -> Any:
    """Read `image,1` as a key and a position."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    keys = [str(item).strip() for item in items]
    if not all(keys):
        raise ValueError("list keys or positions with commas between them, such as image,extra or 0,1")
    return tuple(int(key) if key.removeprefix("-").isdecimal() else key for key in keys)


def _callbacks(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


TaskName = Literal["segmentation", "exclusive-segmentation", "overlapping-segmentation", "classification", "unknown"]
Keys = Annotated[tuple[int | str, ...], BeforeValidator(_keys)]
Callback = Annotated[str, BeforeValidator(lambda given: spelled(given))]
Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds)]
Location = Annotated[Path, AfterValidator(lambda path: Path(os.path.normpath(path.expanduser().absolute())))]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_listed)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class Settings(BaseModel):
    """Every option of `bt train`, named as its flag is. `None` leaves the choice to the bundle."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Cases
    data: Locations = ()
    val_data: Locations = ()
    val_split: float | Literal["bundle"] | None = None
    fold: Annotated[int, Field(ge=0)] | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    group_by: str | None = None
    per_slice: bool = False
    limit: PositiveInt | None = None
    images: Texts = ()
    labels: str | None = None
    label_map: Annotated[dict[int, int], BeforeValidator(_label_map)] = {}
    align_labels: bool = False
    check: bool = True

    # The bundle
    config: Annotated[tuple[Annotated[Path, BeforeValidator(_config_file)], ...], BeforeValidator(_listed)] = ()
    set: Annotated[dict[str, Any], BeforeValidator(_assignments)] = {}
    id: Annotated[dict[str, str], BeforeValidator(_assignments)] = {}
    task: TaskName | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    lr: PositiveFloat | None = None
    workers: Annotated[int, Field(ge=0)] | None = None
    boundary_loss: Annotated[float, Field(gt=0, lt=1)] | None = None
    allow_pickle: bool = False

    # Steps
    inputs: Keys = ()
    outputs: Keys = ()
    truth: Keys = ()
    substeps: PositiveInt | None = None
    accumulate: PositiveInt | None = None
    clip_grad: PositiveFloat | None = None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    callback: Annotated[tuple[Callback, ...], BeforeValidator(_callbacks)] = ()

    # Weights
    weights: Location | None = None
    pretrained: bool = True
    min_weights_match: Annotated[float, Field(gt=0, le=1)] = 0.5
    classes: Annotated[Literal["auto"] | int | tuple[str, ...] | None, BeforeValidator(_classes)] = None
    channels: Annotated[Literal["auto"] | int | None, BeforeValidator(_channels)] = None
    freeze: Texts = ()
    freeze_epochs: PositiveInt | None = None

    # Compute
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    gpus: tuple[int, ...] | Literal["all"] | None = None
    procs: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    deterministic: bool | None = None
    amp: bool | None = None
    amp_dtype: Literal["float16", "bfloat16"] | None = None
    channels_last: bool | None = None
    non_blocking: bool | None = None
    speed: Literal["off", "safe", "max"] = "safe"

    # Clusters
    nodes: PositiveInt = 1
    node_rank: Annotated[int, Field(ge=0)] = 0
    rendezvous: str | None = None
    rank_timeout: Seconds = 1800
    slurm: bool = False

    # Stopping and output
    max_iterations: PositiveInt | None = None
    patience: PositiveInt | None = None
    time_limit: Seconds | None = None
    min_metric: float | None = None
    checkpoint_every: PositiveInt | None = None
    tracking: Literal["mlflow"] | None = None
    tracking_uri: str | None = None
    experiment: str | None = None
    run_name: str | None = None
    out: Location | None = None

    @field_validator("val_split", mode="before")
    @classmethod
    def _val_split(cls, value: Any) -> Any:
        if value is None or value == "bundle":
            return value
        try:
            share = float(value)
        except (TypeError, ValueError):
            share = 1
        if share != -1 and not 0 <= share < 1:
            raise ValueError("give a share below 1 such as 0.2, 0 for no validation, or `bundle` for the bundle's own")
        return "bundle" if share == -1 else share

    @field_validator("gpus", mode="before")
    @classmethod
    def _gpus(cls, value: Any) -> Any:
        if value is None or value == "all":
            return value
        names = [str(name).strip() for name in (value if isinstance(value, list | tuple) else str(value).split(","))]
        if not names or not all(name.isdecimal() for name in names) or len({*map(int, names)}) < len(names):
            raise ValueError("list each GPU's number once, such as 0,1, or say `all`")
        return names

    @field_validator("rendezvous")
    @classmethod
    def _rendezvous(cls, value: str | None) -> str | None:
        host, _, port = (value or "").rpartition(":")
        if value is not None and not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError("give the first node and a free port as HOST:PORT")
        return value

    @model_validator(mode="after")
    def _agree(self) -> Self:
        conflicts = {
            "--substeps and --accumulate are opposites. Drop one.": min(self.substeps or 1, self.accumulate or 1) > 1,
            "--freeze-epochs needs something to freeze. Add --freeze PATTERN.": self.freeze_epochs and not self.freeze,
            "--weights and --no-pretrained contradict each other. Drop one.": self.weights and not self.pretrained,
            f"--gpus needs CUDA, but --device is {self.device}. Drop one.": self.gpus and self.device in ("cpu", "mps"),
            "--procs counts CPU processes. Use it with --device cpu, or choose GPUs with --gpus.": (
                self.procs and (self.gpus or self.device in ("cuda", "mps"))
            ),
            "--amp-dtype and --no-amp contradict each other. Drop one.": self.amp_dtype and self.amp is False,
            "--val-data and --val-split both choose the validation cases. Drop one.": (
                self.val_data and self.val_split is not None
            ),
            "--fold and --folds choose the validation cases, so drop --val-data and --val-split.": (
                (self.fold is not None or self.folds) and (self.val_data or self.val_split is not None)
            ),
            f"--fold counts from 0, so it must be below --folds {self.folds}.": (
                self.folds and (self.fold or 0) >= self.folds
            ),
            f"--node-rank counts from 0, so it must be below --nodes {self.nodes}.": self.node_rank >= self.nodes,
            "--nodes needs --rendezvous HOST:PORT, and an --out folder that all nodes share.": (
                self.nodes > 1 and not self.slurm and not (self.rendezvous and self.out)
            ),
            "--rendezvous is for several nodes without --slurm. Add --nodes N, or drop it.": (
                self.rendezvous and (self.nodes == 1 or self.slurm)
            ),
            "--tracking-uri, --experiment and --run-name belong to a tracker. Add --tracking mlflow.": (
                (self.tracking_uri or self.experiment or self.run_name) and not self.tracking
            ),
        }
        if found := [message for message, applies in conflicts.items() if applies]:
            raise ValueError("\n".join(found))
        return self

    @classmethod
    def gather(cls, file: Path | str | None = None, **options: Any) -> Self:
        """Combine options, then a settings file, then the environment. An option that is `None` is not given."""
        values: dict[str, Any] = {}
        origins: dict[str, str] = {}
        for name, variable in ENVIRONMENT.items():
            if text := os.environ.get(variable, "").strip():
                values[name], origins[name] = text, variable
        for name, value in (read_file(Path(file)) if file else {}).items():
            values[name], origins[name] = value, f"{file}: {name}"
        for name, value in options.items():
            if value is not None:
                if name in ("set", "id") and name in values:
                    value = getattr(cls._checked({name: values[name]}, origins), name) | getattr(
                        cls._checked({name: value}, {}), name
                    )
                values[name] = value
                origins.pop(name, None)
        return cls._checked(values, origins)

    def replace(self, **changes: Any) -> Self:
        """Return validated settings that differ by `changes`."""
        return self._checked(self.model_dump() | changes, {})

    @classmethod
    def _checked(cls, values: dict[str, Any], origins: dict[str, str]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            lines = []
            for fault in error.errors():
                reason = fault["msg"].removeprefix("Value error, ")
                if fault["loc"]:
                    name = str(fault["loc"][0])
                    where = origins.get(name, flag(name))
                    if fault["type"] == "extra_forbidden":
                        reason = f"{where} is not an option. {suggest(name, cls.model_fields)}"
                    else:
                        reason = f"{where} cannot be {fault['input']!r}: {reason[0].lower()}{reason[1:]}."
                lines.append(reason)
            raise InputError("\n".join(lines)) from None


def settle(settings: Settings | Path | str | None, options: dict[str, Any]) -> Settings:
    """Return the settings of a call: `options` over a `Settings` or a settings file."""
    return settings.replace(**options) if isinstance(settings, Settings) else Settings.gather(settings, **options)


def flag(name: str) -> str:
    """Return the command-line spelling of a setting."""
    return "--" + name.replace("_", "-")
