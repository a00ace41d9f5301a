"""The passes for masks that leave something open: its marks move with the label, and the engines leave it out."""

import re
from collections.abc import Iterator
from dataclasses import replace

from bundle_trainer.bundle import code
from bundle_trainer.bundle.statement import role_of
from bundle_trainer.bundle.transforms import MOVING, Step, carrying, chain, loader_steps
from bundle_trainer.data.labels import IGNORED, LabelMap
from bundle_trainer.data.undrawn import LATE_SPAN, PATCHES, require_drawn_classes
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change, Draft
from bundle_trainer.rewriting.statements import before_trainer
from bundle_trainer.rewriting.updates import routed

_LAYS_OUT = re.compile(
    r"EnsureChannelFirst|AsChannelLast|SqueezeDim|EnsureType|To(Tensor|Numpy|Device)|Rand(SmoothDeform|Grid.*)"
    r"|Grid(Patch|Split)|SpatialResample|ResampleToMatch"
)
_TEACHING, _PATCHES = "bundle_trainer.components.teacher", "bundle_trainer.components.partial_patches"
_TEACHER = "bt_teacher"
_LOADS = ("LoadImaged", "LoadScansd")


def leave_out_ignored(draft: Draft) -> Iterator[Change]:
    if (value := draft.settings.ignore_label) is not None:
        _refuse_class(draft, value)
    if not draft.labels.are_masks:
        if draft.settings.undrawn:
            raise InputError("--undrawn is about masks, and needs a bundle that segments. Drop it, or give --task.")
        if value is not None and not draft.split.train:
            raise InputError("--ignore-label leaves out cases of --data. Add --data, or drop --ignore-label.")
        return  # The cases with that label have been left out.
    if not draft.unknown:
        return
    if obstacle := next(_obstacles(draft), None):
        raise InputError(f"{draft.unknown}: {obstacle}")
    if draft.has_undrawn_classes:
        require_drawn_classes(draft.split.cases, replace(draft.labels, label_map=LabelMap(draft.settings.label_map)))
    yield from carry_ignored(draft)
    engines = dict(zip(("trainer", "evaluator"), map(code.reference, draft.ids.engines), strict=False))
    statement = {"_target_": "bundle_trainer.components.ignoring.leave_out", **engines}
    what = "what is not known" if value is None else f"the label {value}"
    yield Change(f"the loss and the metrics leave out {what}", before_trainer(draft, statement))


def add_teacher(draft: Draft) -> Iterator[Change]:
    """Let a planned bundle's patches mind what is unknown, and a teacher label the scans without masks."""
    if not (draft.unknown and draft.spec.expected.takes_unlabelled):
        return
    config, loader = draft.config, draft.ids.train_loader
    sampler, crops = (f"{loader}#{name}" for name in ("sampler", "collate_fn"))
    handlers = config.source(f"{draft.ids.trainer}#train_handlers")
    places = (f"{handlers}#{at}" for at in range(len(config.get(handlers) or ())))
    own = next((id for id in places if role_of(config[config.source(id)], draft.spec.roles) == "augmentation"), None)
    is_as_planned = role_of(config.get(config.source(crops)), draft.spec.roles) == "crops"
    if not (own and is_as_planned and config.kind(sampler) == "RandomSampler"):
        if draft.split.unlabelled:
            raise InputError(f"{draft.unknown}: the bundle's sampler, crops or augmentation are no longer as planned.")
        return
    overlap, has_scribbles = draft.labels.overlap, "edge_weight" in config
    patches = {"_target_": f"{_PATCHES}.PartialAugmentation", "augmentation": config[own], "overlap": overlap}
    patches |= {"edge_weight": code.reference("edge_weight")} if has_scribbles else {}
    edits = {crops: {"_target_": f"{_PATCHES}.PartialCrops", "crops": config[crops]}, own: code.reference(PATCHES)}
    yield Change("patches are cut and varied by what is known of them", edits | {PATCHES: patches})
    if draft.split.unlabelled:
        teacher = {
            "_target_": f"{_TEACHING}.Teacher",
            "network": code.reference(draft.ids.network),
            "sampler": code.reference(sampler),
            "teaches": code.reference("teacher_span") if "teacher_span" in config else list(LATE_SPAN),
            "organs": code.reference("single_piece_classes") if "single_piece_classes" in config else [],
            "overlap": overlap,
            "scribbles": has_scribbles,
        }
        edits = {
            sampler: config[sampler] | {"_target_": f"{_TEACHING}.HalfLabelled"},
            _TEACHER: teacher,
            f"{PATCHES}#teacher": code.reference(_TEACHER),
        }
        yield Change("an average of the network labels the scans without masks", edits)


def carry_ignored(draft: Draft) -> Iterator[Change]:
    """Give the field of the ignored voxels to each transform that may move the label."""
    if not draft.unknown:
        return
    steps = [step for id in (draft.ids.train_loader, draft.ids.val_loader) for step in loader_steps(draft.config, id)]
    if edits := {step.id: carrying(step, IGNORED, optional=False) for step in steps if _may_move(step)}:
        yield Change("the ignored voxels move with the label", edits)
    for id in (draft.ids.train_loader, draft.ids.val_loader):
        marked = [step for step in loader_steps(draft.config, id) if step.changes(IGNORED) and step.keys]
        load = next(
            (step for step in loader_steps(draft.config, id) if step.name in _LOADS and step.changes("label")), None
        )
        # The label may get its channels from a conversion, as in BraTS, which the ignored voxels do not go through.
        if (
            load
            and not load.argument("ensure_channel_first")
            and all(step.kind != "EnsureChannelFirst" for step in marked)
        ):
            yield Change("the ignored voxels get a channel", {f"{load.id}#ignored_with_channel": True})


def _may_move(step: Step) -> bool:
    """Code that is given the label alone cannot move it, or the label would leave its image."""
    if not step.keys or "label" not in step.keys or step.name in (*_LOADS, "CheckSampled"):
        return False
    is_code = step.is_foreign or step.kind.endswith("Lambda")
    return bool(MOVING.fullmatch(step.kind) or _LAYS_OUT.fullmatch(step.kind) or (is_code and len(step.keys) > 1))


def _refuse_class(draft: Draft, value: int) -> None:
    expected = draft.spec.expected
    if not (draft.labels.are_masks or not expected.label_is_mask):
        raise InputError(
            f"The label {value} cannot be ignored, since the bundle's task is not known to be segmentation. "
            f"Name it with --task, or give that label a class, as in --label-map {value}=0."
        )
    if draft.labels.are_masks and value == 0:
        raise InputError(
            "0 is the background, so it cannot be ignored. If it marks what is not labelled, give it another value "
            "and make the true background 0, as in --label-map 0=255,1=0 --ignore-label 255."
        )
    if expected.values_certain and value in (expected.values or ()):
        raise InputError(
            f"The label {value} is to be ignored, but the network has a class for it. "
            "Pass --classes auto, which makes classes of the other values."
        )


def _obstacles(draft: Draft) -> Iterator[str]:
    config, ids = draft.config, draft.ids
    if draft.has_undrawn_classes and (draft.labels.overlap or draft.spec.task.activated):
        yield "an undrawn class is counted with the background, which takes a softmax in the loss. Drop the regions."
    if draft.has_undrawn_classes and not draft.spec.expected.values_certain:
        yield "the bundle's own code converts the labels, so their classes are not known. Pass --classes auto."
    if draft.settings.boundary_loss:
        yield "the distance maps of --boundary-loss would take it for background. Drop --boundary-loss."
    if routed(config, ids.engines, draft.settings, "truth") != ["label"]:
        yield "it is ignored in `label`, but the run has another truth. Train against `label` alone."
    for engine, kind in zip(ids.engines, ("SupervisedTrainer", "SupervisedEvaluator"), strict=False):
        if config.kind(engine) != kind:
            yield f"that takes MONAI's {kind}, but `{engine}` is a {config.kind(engine)}. Choose another bundle."
        for id in (f"{engine}#prepare_batch", f"{engine}#iteration_update"):
            if config.get(id) and config.kind(config.source(id)) not in ("RouteBatch", "Updates"):
                yield f"`bt` cannot follow the label through `{id}`. Remove that with --set, or choose another bundle."
        for step in chain(config, f"{engine}#postprocessing"):
            if step.kind == "Invert" or MOVING.fullmatch(step.kind):
                yield f"`{step.id}` moves the outputs before they are scored. Disable that step with --set."
    for id in config.reachable(f"{ids.trainer}#loss_function"):
        if id.endswith("#reads") and config.value(id) not in ("label", ["label"]):
            yield f"the loss also reads the field of `{id}`, which knows nothing of it. Remove that term."
