"""The content of `model.json`: all that it takes to use a run's weights."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from bundle_trainer import tasks
from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.bundle.inference import Parts
from bundle_trainer.data.case import Profile
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.values import LabelTable, table_of

Transforms = Literal["trained", "merged", "blank label", "own"]
Network = Literal["trained", "own"]
Postprocessing = Literal["own", "inverted", "resampled"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Training(_Frozen):
    """The training config as the user's options left it, before the planner fitted it to one run.

    `files` are the names of the configs that were merged. `defaults` has what each id of `--set` held before.
    """

    config: dict[str, Any]
    ids: Ids
    files: tuple[str, ...]
    defaults: dict[str, Any] = {}
    migrations: tuple[str, ...] = ()


class Routes(_Frozen):
    """What the network was trained to read, which of its outputs counts, and what that was scored against."""

    inputs: tuple[str | int, ...] = ("image",)
    outputs: tuple[str | int, ...] = ()
    truth: tuple[str | int, ...] = ("label",)


class Evidence(_Frozen):
    """What running the bundle has shown. Where nothing has, the planner goes by what it reads.

    `labels` has the classes that the transforms make of each label value. `transforms`, `network` and
    `postprocessing` name the way of writing each part of the inference config that agreed with validation.
    """

    outputs: int | None = None
    labels: dict[int, tuple[int, ...]] = {}
    transforms: Transforms | None = None
    network: Network = "trained"
    postprocessing: Postprocessing = "own"


class Inference(_Frozen):
    """A config that stock MONAI runs. `file` names the bundle's config that it grew from, if any.

    `fields` are those that a case must have. `omitted` are validation's steps that prediction does without, by design.
    """

    config: dict[str, Any] = {}
    parts: Parts = Parts()
    file: str | None = None
    fields: tuple[str, ...] = ("image",)
    omitted: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Proof(_Frozen):
    """The case that went through validation's path and prediction's, and each difference that was not mended."""

    case: str
    faults: tuple[str, ...] = ()


class Model(_Frozen):
    """A network with all that it takes to use it.

    `classes` names what it tells apart, and `values` has the label value of each, after `label_map`. `channels` names
    its inputs in order. `named` has the data's own name for each label value, or for each column of labels.
    """

    # Where the model lies now, which is not stored: the bundle's files, the weights, and the run if there is one.
    root: Path = Field(exclude=True)
    weights: Path = Field(exclude=True)
    run: Path | None = Field(default=None, exclude=True)

    name: str
    task: Annotated[Task, PlainValidator(tasks.restore), PlainSerializer(tasks.store)]
    classes: tuple[str, ...] = ()
    values: tuple[int, ...] = ()
    label_map: dict[int, int] = {}
    channels: tuple[str, ...] = ()
    # The training data's other names for `channels`, and the `--images` and `--labels` that it was read with.
    channel_aliases: tuple[tuple[str, ...], ...] = ()
    chosen_images: tuple[str, ...] = ()
    chosen_labels: str | tuple[str, ...] | None = None
    # Whether further modalities are resampled onto the first as they are read.
    align_images: bool = False
    profile: Profile | None = None
    named: dict[int, str] = {}
    adaptation: Adaptation | None = None
    routes: Routes = Routes()
    allow_pickle: bool = False
    # The fingerprint of each file that the configs read by its absolute path, and so not from the run's copy.
    outside: dict[str, str | None] = {}
    evidence: Evidence = Evidence()
    proof: Proof | None = None
    metadata: dict[str, Any] = {}
    inference: Inference = Inference()
    training: Training | None = None

    @property
    def restored(self) -> dict[int, int]:
        """The value in the user's files for each that a prediction may hold."""
        in_files = self.profile.raw_values if self.profile else ()
        painted = [value for value, row in self.label_table.items() if row and self.task.overlap]
        return LabelMap(self.label_map).undo(dict.fromkeys((0, *self.values, *painted)), in_files)

    @property
    def regions(self) -> list[tuple[int, ...]]:
        """All the label values of each class, where `--regions` has made them."""
        return head.regions(self.metadata)

    @property
    def paints_in_order(self) -> bool:
        return bool(self.regions and head.described(self.metadata, "outputs").get("painted_in_order"))

    @property
    def label_table(self) -> LabelTable:
        """The classes that each label value becomes, as far as that is known."""
        return table_of(self.regions) or self.evidence.labels

    @property
    def painted(self) -> LabelTable | None:
        """The overlapping classes that each value of a prediction stands for, if it is a value of the labels."""
        table = self.label_table or {value: (output,) for output, value in enumerate(self.values)}
        if not self.task.overlap or not set(self.values) <= table.keys():
            return None
        return {written: table[value] for value, written in self.restored.items() if value in table}

    @property
    def written_values(self) -> list[list[int]]:
        """The values in a predicted mask that stand for each class. There are none where that is not known."""
        if not self.task.overlap:
            return [[self.restored[value]] for value in self.values]
        painted = self.painted or {}
        return [[value for value, row in painted.items() if at in row] for at in range(len(self.classes)) if painted]

    @property
    def bundle(self) -> Bundle | None:
        """The training side, where there is one."""
        if not (training := self.training):
            return None
        files = tuple(self.root / "configs" / name for name in training.files)
        config = Config(training.config)
        config.overridden = {id: id for id in training.defaults}
        return Bundle(self.root, self.metadata, files, None, config, training.ids)


def stored_model(run: Run) -> Model:
    places = {"root": run.bundle_copy, "weights": run.model, "run": run.folder}
    try:
        return Model.model_validate(run.read("model.json") | places)
    except (ValueError, TypeError) as error:
        raise InputError(f"{run.model_file} is damaged. Restore it from a backup.\n{error}") from None


def store_model(run: Run, model: Model) -> None:
    write_json(run.model_file, model.model_dump(mode="json"))
