"""Take a case's label through the bundle's own transforms, as far as they change its values and not its grid."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, MapTransform

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.code import reference
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import (
    CHOOSERS,
    Step,
    array_loader,
    loader_steps,
    loader_transforms,
    steps_and_functions,
)
from bundle_trainer.data.alignment import misfit
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.segments import match_segments
from bundle_trainer.data.grid import Scan, in_c_order
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import PICTURES, file_format, paths
from bundle_trainer.data.structures import read_label
from bundle_trainer.data.undrawn import undrawn_in_mask, unknown_voxels
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.model.building import built_steps, parser_for
from bundle_trainer.rewriting.draft import Draft
from bundle_trainer.rewriting.ignoring import carry_ignored
from bundle_trainer.rewriting.repairs import repair_loading
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.segmentation.flip_detection import is_shifted, undo_reorientation
from bundle_trainer.tasks.spec import changing_values
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times

_CPU = torch.device("cpu")
_LAYOUT = ("LoadImage", "EnsureChannelFirst", "CastToType", "ToNumpy", "ToTensor", "EnsureType")
_NOTHING = {"_target_": "Identityd", "keys": "label"}


class UntracedLabel(InputError):
    """Nothing tells where the voxels of a converted label belong."""


def reading_cases(model: Model, split: Split, settings: Settings) -> Draft:
    """Return the training config with the readers that these cases need, as a run on them would have it."""
    bundle = model.bundle
    assert bundle
    draft = Draft(bundle, model.spec, settings, Compute(), split, bundle.root, Config(bundle.config.content))
    draft.apply(repair_loading, carry_ignored)
    return draft


def value_steps(bundle: Bundle, loader: str | None) -> list[Step]:
    """Return the steps of a loader that may change what a label's values mean, code of any kind included."""
    return changing_values(steps_and_functions(bundle.config, loader))


class GroundTruth:
    """Gives the labels of `split.val` as the loss would get them. `training` takes those of the trainer's loader."""

    def __init__(self, model: Model, split: Split, settings: Settings, training: bool = False) -> None:
        self._model, self._settings = model, settings
        self._labels = replace(
            model.labels,
            label_map=LabelMap(settings.label_map),
            ignored=settings.ignore_label,
            undrawn=settings.undrawn,
        )
        self._segments = match_segments(split.segments, model.labels.by_value, settings.label_map)
        self._transforms: Compose | None = None
        self._encoder: Any = None
        self._rows_first = False
        if bundle := model.bundle:
            loader = bundle.ids.train_loader if training else bundle.ids.val_loader or bundle.ids.train_loader
            # Objects are scored as they are numbered, whatever the loss gets of them.
            if (value_steps(bundle, loader) and not model.labels.numbered) or not model.labels.kind:
                loads = [step for step in loader_steps(bundle.config, loader) if step.kind == "LoadImage"]
                self._rows_first = any(step.argument("reverse_indexing") is False for step in loads)
                both_sides = Split(split.val, split.val, segments=split.segments)
                self._transforms = _label_transforms(model, reading_cases(model, both_sides, settings), loader)
        elif model.labels.overlap and model.labels.are_masks and len(model.classes) > 1 and not _lists_values(model):
            raise InputError("The bundle's outputs overlap, and it has no training config to derive them from a label.")
        elif _lists_values(model) and (step := model.labels.encoder):
            self._encoder = parser_for(Config({"step": step}), model, _CPU).get_parsed_content("step")

    def given(self, case: Case, image: Scan) -> Any:
        """Return a label as the file or the list has it, after `--label-map`. Ignored voxels are background."""
        label = self.given_and_ignored(case, image)[0]
        return label.astype("float32") if self._model.labels.are_masks else label

    def given_and_ignored(self, case: Case, image: Scan) -> tuple[Any, np.ndarray | None]:
        label = case.fields.get("label")
        if not self._model.labels.are_masks:
            if label is None:
                raise InputError("it has no label to compare with. Give labelled cases, or use `bt predict`.")
            return label, None
        if not (files := paths(label)):
            raise InputError("it has no mask to compare with. Give labelled cases, or use `bt predict`.")
        mask, _ = read_label(label, image, self._segments, self._settings.align_labels)
        is_array = file_format(files[0]) == ".npy"  # Its file does not tell its channels from its other axes.
        if not is_array and (difference := misfit(mask, image)):
            raise InputError(difference)
        values = _compact(mask.array, self._settings.label_map.values())
        return values, unknown_voxels(values, self._labels, mask.spacing)

    def undrawn(self, case: Case, given: Any) -> list[bool]:
        return undrawn_in_mask(case, given, self._labels) if self._labels.are_masks else []

    def converted(self, case: Case, given: Any) -> Any:
        """Return a label after the bundle's own conversion. Where that also turns a mask, it is turned back."""
        if self._transforms:
            label = self._transforms(dict(case.fields))["label"]
            is_picture = any(file_format(file) in PICTURES for file in paths(case.fields["label"]))
            label = bare(label).transpose(-1, -2) if is_picture and self._rows_first else label
            return _as_given(label, np.asarray(given, "float32")) if self._model.labels.are_masks else label
        if not self._encoder:
            return given
        values = torch.as_tensor(given)
        return self._encoder({"label": values.float() if self._model.labels.are_masks else values})["label"]


def _compact(mask: np.ndarray, further: Iterable[int]) -> np.ndarray:
    """Return a copy of a mask in 16 bits, if those hold its values and the `further` ones. Otherwise in floats."""
    fits = mask.dtype.kind in "bui" and all(abs(int(value)) < 2**15 for value in (mask.min(), mask.max(), *further))
    dtype = np.int16 if fits else np.float32
    return in_c_order(mask[0], dtype)[None] if mask.shape[0] == 1 and mask.ndim == 4 else mask.astype(dtype)


def _as_given(label: Any, given: np.ndarray) -> Any:
    converted = bare(label).cpu().float().numpy()
    is_comparable = len(given) == 1 and converted.ndim == given.ndim
    converted = converted[None] if converted.ndim < given.ndim else converted
    if (
        len(given) == 1
        and converted.ndim == given.ndim
        and (back := undo_reorientation(given[0], converted)) is not None
    ):
        return torch.from_numpy(back)
    if is_comparable and _claims_to_be_unmoved(label) and is_shifted(given[0], converted):
        raise UntracedLabel(
            f"the bundle's own code makes a label of {times(converted.shape[1:])} from {times(given.shape[1:])}, "
            "and keeps no record of where it lies. Crop, pad and resize with MONAI's transforms, which do."
        )
    return label


def _claims_to_be_unmoved(label: Any) -> bool:
    meta = getattr(label, "meta", {})
    return "original_affine" in meta and np.array_equal(np.asarray(meta["affine"]), meta["original_affine"])


def _lists_values(model: Model) -> bool:
    return bool(head.described(model.metadata, "outputs").get("label_values"))


def _label_transforms(model: Model, draft: Draft, loader: str | None) -> Compose:
    config, original = draft.config, draft.bundle
    wanted = {step.id for step in value_steps(original, loader)}
    has_code = any(step.is_foreign for step in value_steps(original, loader))
    whole_case = not model.labels.kind
    for step in loader_steps(original.config, loader):
        lays_out = step.kind in _LAYOUT and (has_code or step.changes("label"))
        is_needed = step.id in wanted or lays_out or (whole_case and not step.kind.startswith("Rand"))
        config.update({} if is_needed else {step.id: _NOTHING})
    ids = loader_transforms(config, loader)
    config.update({id: _NOTHING for id in reversed(config.components(*ids)) if config.kind(id) in CHOOSERS})
    config["bt_labels"] = [*filter(None, [array_loader(config, loader, ["image", "label"])]), *map(reference, ids)]
    steps = built_steps(parser_for(config, model, _CPU).get_parsed_content("bt_labels"))
    for step in steps:
        if isinstance(step, MapTransform):  # A step that made one of its keys may have been left out.
            step.allow_missing_keys = True
    return Compose(steps)
