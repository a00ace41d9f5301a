"""The content of `model.json`: all that it takes to use a run's weights."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from bundle_trainer import tasks
from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.bundle.inference import Parts
from bundle_trainer.bundle.transforms import mirrored_axes
from bundle_trainer.data.case import Profile
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.data.names import BARE_DICOM, WITHOUT_POSITION, file_format, main_path
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.runs.upgrade import stated
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.spec import BundleSpec, inference_spec, spec_of

TRAINING_PROFILE = "training_profile"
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
    # The bundle's own classes by their `_target_`, where they have been imported apart from any other `scripts`.
    imported: dict[str, Any] = Field(default={}, exclude=True)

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
    # The ending of the training images' files, such as `.png`.
    image_format: str | None = None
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

    def replace(self, **changes: Any) -> "Model":
        changed = self.model_copy(update=changes)
        for derived in ("labels", "spec", "distribution"):
            vars(changed).pop(derived, None)
        return changed

    @cached_property
    def labels(self) -> LabelSchema:
        regions = tuple(head.regions(self.metadata))
        return replace(
            self.task.labels,
            names=self.classes,
            values=self.values,
            regions=regions,
            named=(self.named or head.label_names(self.metadata)) if regions else {},
            painted_in_order=bool(regions and head.described(self.metadata, "outputs").get("painted_in_order")),
            conversion=self.evidence.labels,
            label_map=LabelMap(self.label_map),
            in_files=self.profile.raw_values if self.profile else (),
            segment_values=self.profile.segment_values if self.profile else (),
        )

    @cached_property
    def spec(self) -> BundleSpec:
        if bundle := self.bundle:
            return spec_of(bundle, self.task)
        return inference_spec(Config(self.inference.config), self.inference.parts, self.metadata, self.task)

    @property
    def network_channels(self) -> int | None:
        return head.size(Config(self.inference.config), self.inference.parts.network, head.INPUTS)

    @cached_property
    def distribution(self) -> TrainingDistribution:
        """What the model takes as its image, by which to read new cases and to judge them."""
        # The bundle's own code may add channels, so the network's count is the last resort.
        profile = self.profile or (None if self.run else self._stated_profile)
        trained = profile.channels[0] if profile and profile.channels else None
        count = self.spec.expected.channels or trained or self.network_channels
        namings = (self.channels, *self.channel_aliases) if self.channels else ()
        labels = self.chosen_labels or (self.classes if self.labels.are_columns else None)
        channels = Channels(count, namings, self.chosen_images, labels)
        view = profile.field_of_view if profile and self.task.needs_known_extent else None
        return TrainingDistribution(channels, profile, self.spec.expected, view, self.image_format)

    @property
    def _stated_profile(self) -> Profile | None:
        """An export has it in its metadata."""
        with suppress(ValidationError):
            return TypeAdapter(Profile).validate_python(head.described(self.metadata, "inputs").get(TRAINING_PROFILE))
        return None

    @property
    def mirror_axes(self) -> tuple[int, ...]:
        """The spatial axes along which training has flipped its images at random."""
        bundle = self.bundle
        return (
            mirrored_axes(bundle.config, bundle.ids.trainer, bundle.ids.train_loader, self.spec.roles) if bundle else ()
        )

    @property
    def one_class_each(self) -> bool:
        """Tell whether every case of the training had a single class for its label."""
        return bool(self.profile and self.profile.classes)

    @property
    def needs_position(self) -> bool:
        """Tell whether the transforms go by an image's spacing or orientation, and the training images had one."""
        expected = self.spec.expected
        if profile := self.profile or (None if self.run else self._stated_profile):
            return bool(profile.spacing and (expected.spacing_id or expected.orientation or expected.reads_header))
        if expected.takes_pixel_sizes:
            return True
        if self.image_format:
            return self.image_format not in WITHOUT_POSITION and bool(expected.spacing_id)
        return bool(expected.spacing_id and (expected.dimensions == 3 or expected.planned_spacing))

    @property
    def bundle(self) -> Bundle | None:
        """The training side, where there is one."""
        if not (training := self.training):
            return None
        files = tuple(self.root / "configs" / name for name in training.files)
        config = Config(training.config)
        config.overridden = {id: id for id in training.defaults}
        return Bundle(self.root, self.metadata, files, None, config, training.ids)


def format_of(cases: Sequence[Mapping[str, Any]]) -> str | None:
    """A DICOM series may be a folder, or files of any name."""
    file = next(filter(None, map(main_path, cases)), None)
    return file and (".dcm" if file_format(file) in ("", BARE_DICOM) else file_format(file))


def stored_model(run: Run) -> Model:
    places = {"root": run.bundle_copy, "weights": run.model, "run": run.folder}
    try:
        model = Model.model_validate(run.read("model.json") | places)
    except (ValueError, TypeError) as error:
        raise InputError(f"{run.model_file} is damaged. Restore it from a backup.\n{error}") from None
    if "image_format" not in model.model_fields_set:
        model = model.replace(image_format=format_of(run.read("split.json")["train"]))
    return model.replace(metadata=stated(model.metadata, run.record))


def store_model(run: Run, model: Model) -> None:
    write_json(run.model_file, model.model_dump(mode="json"))
