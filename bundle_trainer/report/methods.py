"""Write the methods section of a paper from what a run has recorded, and from the config that it has executed."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.statement import Statement
from bundle_trainer.data.case import SEEN_BY_WEIGHTS, Case
from bundle_trainer.data.identities import only_suggests
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.undrawn import LATE_SPAN, PATCHES, exchanges_boxes, leave_classes_open
from bundle_trainer.model import stored_model
from bundle_trainer.report import phrases
from bundle_trainer.report.parts import Part, TrainedParts, parts_of
from bundle_trainer.report.phrases import listed
from bundle_trainer.report.references import Work, references_in
from bundle_trainer.runs import Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.record import Observed, ObservedOptimiser, Record
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.runs.upgrade import stated
from bundle_trainer.settings.varying import spelled
from bundle_trainer.wording import plural, times

_LIBRARIES = {
    "monai": f"MONAI {{}} {Work.MONAI}",
    "torch": f"PyTorch {{}} {Work.PYTORCH}",
    "pytorch-ignite": "PyTorch-Ignite {}",
}
_CLEANING = re.compile("KeepLargest|FillHoles|RemoveSmall|LabelFilter")
_PLANNED_AUGMENTATION = {"warped", "rotation", "zoom", "mirror_axes", "contrast"}


@dataclass(frozen=True)
class Methods:
    """`details` has each part of the training with its arguments."""

    paragraphs: list[str]
    details: dict[str, str]
    references: list[str]


def methods_of(target: Run | CrossValidation | Sweep) -> Methods | None:
    """Return None before the first epoch has ended. A sweep is described by its best trial."""
    runs, group = target.runs, list[str]()
    if isinstance(target, Sweep):
        runs = [trial.run for each in target.ranking[:1] for trial in each.trials[:1] if trial.run]
        group = list(_sweep(target)) if runs else []
    if not (runs and all(run.record.epochs_done for run in runs)):
        return None
    if isinstance(target, CrossValidation):
        group = list(_folds(target))
    first, metadata = runs[0], runs[0].read("metadata.json")
    config, ids = Config(first.read("config.json")), first.record.ids
    if ids.epochs and first.record.epochs:  # A time limit may have changed the number, and the schedule with it.
        config[ids.epochs] = first.record.epochs
    inference = stored_model(first).inference if first.record.stores_model else None
    parts = parts_of(config, ids, inference, Statement.of(stated(metadata, first.record)).roles)
    if (seen := first.record.observed) and len(seen.optimisers) == len(parts.optimiser):
        parts = replace(parts, optimiser=list(map(_as_observed, parts.optimiser, seen.optimisers)))
    profile = first.split.profile
    paragraphs = [
        list(_data(runs)),
        [
            *_preprocessing(parts, "pixels" if profile and not profile.spacing else "mm"),
            *_sampling(parts, config.value("train#prevalence#balanced") is True),
        ],
        [*_network(first.record, parts), *_objective(first, parts), *_training(runs), *_validation(runs, parts)],
        group or list(_chosen(first)),
        list(_credit(first.record, metadata)),
    ]
    details = {name.capitalize(): "; ".join(map(str, each)) for name, each in vars(parts).items() if each}
    cited = metadata.get("references")
    texts = [" ".join(sentences) for sentences in paragraphs if sentences]
    own = map(str, cited if isinstance(cited, list) else filter(None, [cited]))
    return Methods(texts, details, [*references_in(" ".join(texts)), *own])


def _data(runs: Sequence[Run]) -> Iterator[str]:
    sides, split = runs[0].read("split.json"), runs[0].split
    train, val = len(sides["train"]), len(sides["val"])
    if not split.train:
        yield "The bundle's own data was used."
        return
    cases = (*split.train, *split.val)
    # Paths only suggest who is who.
    count, by_names = len(_groups(cases)), only_suggests(split.grouped_by)
    patients = f", in {plural(count, 'group')} by {split.grouped_by}" if by_names else f" of {plural(count, 'patient')}"
    one = "group" if by_names else "patient"
    is_grouped = all(case.group for case in cases)
    yield f"The data set comprised {plural(train + val, 'case')}{patients if is_grouped else ''}."
    if (profile := split.profile) and profile.shape:
        spacing = f", at a median spacing of {times(profile.spacing.median)} mm" if profile.spacing else ""
        yield f"Their median size was {times(profile.shape.median)}{spacing}."
    if len(runs) > 1:
        yield f"They were divided into {len(runs)} folds."
    else:
        yield f"Of the cases, {train:,} were used for training and {f'{val:,}' if val else 'none'} for validation."
    if skipped := len({fault.case for fault in split.skipped}):
        yield f"A check of the files had left out {plural(skipped, 'more case')}."
    if counts := sorted({len(run.split.unlabelled) for run in runs} - {0}):
        span = f"{counts[0]:,} to " * (len(counts) > 1) + plural(counts[-1], "scan")
        yield f"The training also used {span} without masks, none of a validation patient."
    if "slices" in runs[0].record.settings.undrawn:
        yield "Slices that were empty in a mask counted as not drawn, and were left out of the scores."
    if leave_classes_open(cases, runs[0].record.settings.undrawn):
        yield (
            "A class that was not drawn in a case counted with its background, by the marginal loss "
            f"{Work.MARGINAL_LOSS}, and was not scored there."
        )
    if any(finding.kind == SEEN_BY_WEIGHTS for run in runs for finding in run.split.findings):
        yield "The starting weights had been trained on some of the validation cases."
    if is_grouped and val:
        leaks = any(_groups(each.train) & _groups(each.val) for each in (run.split for run in runs))
        yield f"{f'Some {one}s were' if leaks else f'No {one} was'} in both training and validation."


def _groups(cases: Sequence[Case]) -> set[str]:
    return {case.group for case in cases if case.group}


def _preprocessing(parts: TrainedParts, unit: str) -> Iterator[str]:
    if told := list(
        phrases.preprocessing([part for part in parts.preprocessing if "keys" not in part.arguments], unit)
    ):
        yield f"The images were {listed(told)}."


def _sampling(parts: TrainedParts, is_balanced: bool) -> Iterator[str]:
    if is_balanced:
        yield "Each class was drawn equally often, and the probabilities are corrected to the classes' shares."
    by_role = {part.role: part.arguments for part in parts.augmentation}
    if None not in by_role and by_role.get("augmentation", {}).keys() >= _PLANNED_AUGMENTATION:
        rules = next((part.arguments.get("rules") for part in parts.preprocessing if part.role == "intensity"), None)
        inputs = len(rules) if isinstance(rules, list) else None
        yield from _planned_augmentation(by_role.get("crops", {}).get("near_class"), by_role["augmentation"], inputs)
    elif parts.augmentation:
        yield f"Training data were augmented with random {listed(map(phrases.augmentation, parts.augmentation))}."


def _planned_augmentation(near_class: float | None, given: dict[str, Any], inputs: int | None) -> Iterator[str]:
    """The scripts of a bundle that `bt` has planned are known, so their arguments can be put into words."""
    if near_class:
        yield f"Patches were sampled at random, {near_class:.0%} of them near a labelled structure."
    warps = {
        f"rotated by up to {math.degrees(given['rotation']):.0f} degrees": given["rotation"],
        f"translated by up to {given.get('shift', 0):.0%} of their size": given.get("shift"),
        f"scaled by a factor of up to {1 + given['zoom']:g}": given["zoom"],
    }
    if given["warped"] and (used := [warp for warp, strength in warps.items() if strength]):
        yield f"For augmentation, {given['warped']:.0%} of the samples were {listed(used)}."
    if axes := given["mirror_axes"]:
        yield f"Samples were mirrored at random along {len(axes)} of their axes."
    if given["contrast"]:
        spared = f", except in {phrases.channels(fixed)}" if (fixed := given.get("fixed")) else ""
        if not fixed or len(fixed) != inputs:
            yield f"Gamma, contrast and brightness were varied at random, and noise was added to some samples{spared}."
    others = {
        "spun": "rotated by any angle",
        "coarsened": "reduced in resolution",
    }
    if given.get("unitless"):
        others |= {
            "biased": "given a bias field",
            "dimmed": "dimmed",
            "noised": "given correlated noise",
            "relevelled": "given another brightness for each class",
            "spotted": "given spots within a class",
            "recontrasted": f"given a random contrast by GIN {Work.GIN}",
        }
    if used := [f"{given[id]:.0%} were {what}" for id, what in others.items() if given.get(id)]:
        yield f"To mimic other scanners, {listed(used)}."
        if (unitless := given.get("unitless")) and inputs and len(unitless) < inputs:
            yield f"Those changes of intensity applied only to {phrases.channels(unitless)}."


def _network(record: Record, parts: TrainedParts) -> Iterator[str]:
    seen, weights, settings = record.observed, record.weights, record.settings
    described = phrases.network(parts.network[0]) if parts.network else None
    name = described or (seen.network if seen else listed(part.title for part in parts.network))
    yield f"The network was {name}."
    if seen:
        yield f"It had {plural(seen.parameters, 'parameter')}."
    if weights.source or weights.loaded:
        origin = f"the weights in {_short(settings.weights)}" if settings.weights else "the bundle's weights"
        share = f", which gave {weights.loaded:,} of its {weights.total:,} tensors" if weights.total else ""
        yield f"It was fine-tuned from {origin}{share}."
    elif any(part.arguments.get(name) for part in parts.network for name in ("pretrained", "pretrained_url")):
        yield "It started from pretrained weights that the network fetches itself."
    else:
        yield "It was trained from scratch."
    if settings.freeze:
        until = f" for the first {plural(settings.freeze_epochs, 'epoch')}" if settings.freeze_epochs else ""
        yield f"The layers {', '.join(settings.freeze)} were frozen{until}."


def _objective(run: Run, parts: TrainedParts) -> Iterator[str]:
    config, seen = run.read("config.json"), run.record.observed
    if parts.loss:
        yield f"The loss was {phrases.loss(parts.loss)}."
    if weight := "edge_weight" in config.get(PATCHES, ()) and config["edge_weight"]:
        yield f"A gated CRF loss {Work.GATED_CRF} of weight {weight} spread the scribbles to the edges in the images."
    if run.split.unlabelled:
        boxes = f", and at first the patches exchanged boxes, as in bidirectional copy-paste {Work.COPY_PASTE}"
        boxes *= exchanges_boxes(config.get("teacher_span", LATE_SPAN))
        yield f"A mean teacher {Work.MEAN_TEACHER} gave pseudo-labels to the unknown voxels{boxes}."
    observed = seen.optimisers if seen and len(seen.optimisers) == len(parts.optimiser) else ()
    for part, own in zip_longest(parts.optimiser, observed):
        yield _optimiser(part, own, run.record)
    if parts.schedule:
        yield f"The learning rate followed {listed(map(phrases.schedule, parts.schedule))}."


def _optimiser(part: Part, seen: ObservedOptimiser | None, record: Record) -> str:
    """Only its config tells of an older run's rate, and not even that if the config has been edited."""
    is_as_written = not (record.forced or part.name == "Muon" or (record.observed and record.observed.optimisers))
    written = part.arguments.get("lr") if is_as_written else None
    rates = seen.rates if seen else [written] if isinstance(written, int | float) else []

    def at(factor: float = 1) -> str:
        return f"at a learning rate of {listed(f'{rate * factor:g}' for rate in rates)}"

    if seen and seen.kernel_factor and rates:
        decay = f" and a weight decay of {value:g}" if (value := seen.arguments.get("weight_decay")) else ""
        return (
            f"The convolution kernels were optimised with Muon {Work.MUON}, {at(seen.kernel_factor)}{decay}, "
            f"and the other parameters with Adam {Work.ADAM}, {at()}."
        )
    return f"The optimiser was {phrases.optimiser(part, seen.arguments if seen else {})}{f', {at()}' if rates else ''}."


def _training(runs: Sequence[Run]) -> Iterator[str]:
    records = [run.record for run in runs]
    record, settings = records[0], records[0].settings
    length = _span([each.epochs_done for each in records], "epoch")
    if all(each.observed for each in records):
        length += f" ({_span([each.observed.steps for each in records if each.observed], 'iteration')})"
    places = dict.fromkeys(
        place for each in records for place in (each.observed and each.observed.computes) or [str(each.compute)]
    )
    seed = f"on {' and '.join(places)}, with the seed {record.seed}"
    yield f"{'Each fold' if len(runs) > 1 else 'The network'} was trained for {length} {seed}."
    if stops := sorted({each.stopped_by for each in records if each.stopped_by}):
        yield f"Training was ended by {' or '.join(stops)}."
    if (seen := record.observed) and seen.batch:
        size = f"inputs of {times(seen.size)}" if seen.size else "inputs of varying size"
        yield f"The batch size was {seen.batch}{' on each device' * (record.world_size > 1)}, with {size}."
    mapped = str(LabelMap(settings.label_map)).replace("=", " to ").replace(",", ", ")
    facts = {
        f"Mixed precision was used{_precisions(seen)}.": seen and (seen.mixed_precision or len(seen.precisions) > 1),
        f"Each update took the gradients of {settings.accumulate} batches.": (settings.accumulate or 1) > 1,
        f"Each batch gave {settings.substeps} updates.": (settings.substeps or 1) > 1,
        f"Gradients were clipped to a norm of {settings.clip_grad}.": settings.clip_grad,
        f"The model is a moving average of the weights, with a decay of {settings.ema}.": settings.ema,
        f"The label {settings.ignore_label} was ignored in loss and metrics.": settings.ignore_label is not None,
        f"Label values were remapped: {mapped}.": mapped,
        f"The boundary loss had a final weight of {settings.boundary_loss}.": settings.boundary_loss,
        f"The classes were the regions {settings.regions}.": settings.regions,
        f"{plural(len(settings.callback), 'callback')} of the user's took part.": settings.callback,
        "Training was extended after it had first ended.": any(each.extension_count for each in records),
        "Files were changed while training was under way.": any(each.forced for each in records),
        "Training has not finished.": any(run.status != "finished" for run in runs),
    }
    yield from (sentence for sentence, applies in facts.items() if applies)


def _as_observed(part: Part, seen: ObservedOptimiser) -> Part:
    """A config may have been edited to no effect, since a resume takes the checkpoint's values."""
    ran = {name: list(value) if isinstance(value, tuple) else value for name, value in seen.arguments.items()}
    return replace(
        part,
        arguments={
            name: value if ran.get(name, value) == value else ran[name] for name, value in part.arguments.items()
        },
    )


def _precisions(seen: Observed | None) -> str:
    halves = [name for name in (seen.precisions if seen else ()) if name != "float32"]
    in_part = " for a part of the training" if seen and len(halves) < len(seen.precisions) else ""
    return f", in {' and '.join(halves)}{in_part}" if halves else ""


def _validation(runs: Sequence[Run], parts: TrainedParts) -> Iterator[str]:
    best = runs[0].record.best
    for part in parts.validation if best else ():
        if isinstance(window := part.arguments.get("roi_size"), list) and min(window) > 0:
            yield f"Validation used a sliding window of {times(window)} over each image."
    yield from _postprocessing(parts)
    if not best:
        yield "The weights of the last epoch were kept."
        return
    epoch = f" (epoch {best.epoch})" if len(runs) == 1 else ""
    yield (
        f"The weights with the best {phrases.metric(best.metric)} in validation{epoch} were kept, "
        "so scores on the validation cases are optimistic."
    )


def _postprocessing(parts: TrainedParts) -> Iterator[str]:
    if cleaning := [part for part in parts.prediction if _CLEANING.match(part.name)]:
        yield f"Predicted masks were postprocessed by {listed(map(phrases.postprocessing, cleaning))}."
    for given in (part.arguments for part in parts.prediction if part.name == "SeparateObjectsd" and part.role):
        yield (
            "The network classified each voxel as background, or as the core or the rim of an object. Each connected "
            "core became an object, and the remaining foreground was assigned to the nearest core."
        )
        limits = {"least_voxels": "fewer than {} voxels", "least_confidence": "a mean probability below {}"}
        if dropped := [words.format(given[name]) for name, words in limits.items() if given.get(name)]:
            yield f"Objects with {' or '.join(dropped)} were dropped."


def _chosen(run: Run) -> Iterator[str]:
    if components := run.kept_components:
        yield f"A predicted mask keeps only {components}, which was chosen on the validation cases."


def _folds(folds: CrossValidation) -> Iterator[str]:
    if caveat := folds.caveat:
        yield f"What is said above is true of the first fold. {caveat}"
    if not folds.overlap:
        yield "Each case was scored by the one fold that had not trained on it."
    yield "For new cases, the outputs of all folds are averaged."
    if folds.runs[0].record.has_own_bundle:
        yield "The configuration was planned from the training cases of the first fold, and shared by all."
    if components := folds.kept_components:
        yield f"A predicted mask keeps only {components}, which was chosen on the out-of-fold masks."


def _sweep(sweep: Sweep) -> Iterator[str]:
    trials, best = sweep.trials, sweep.ranking[0]
    varied = sweep.read(sweep.file)["vary"]
    space = "; ".join(
        f"{name} from {each.replace('..', ' to ')}" if isinstance(each, str) else f"{name} among {', '.join(each)}"
        for name, each in varied.items()
    )
    how = f"A search with Optuna {Work.OPTUNA}" if sweep.is_search else "A grid"
    yield f"{how} of {plural(len(trials), 'trial')} on the same validation cases varied {space}."
    for status, verb in (("pruned", "were pruned by the median rule"), ("failed", "failed")):
        if count := sum(trial.status == status for trial in trials):
            yield f"Of these, {count} {verb if count > 1 else verb.replace('were', 'was')}."
    if sweep.status != "finished":
        done = sum(trial.status in ("finished", "pruned", "failed") for trial in trials)
        yield f"Only {done} of its {sweep.count} trials had ended when this was written."
    if len(best.trials) > 1 and best.values:
        yield f"The values were ranked by their mean score over the seeds, and {spelled(best.values)} came first."
    yield f"The run that is described here had {spelled(best.trials[0].values)}."
    yield "It was chosen by its validation score, which therefore overstates how it does on new cases."


def _credit(record: Record, metadata: dict[str, Any]) -> Iterator[str]:
    versions = record.versions
    libraries = ", ".join(title.format(versions[name]) for name, title in _LIBRARIES.items() if versions.get(name))
    yield f"Training used bundle_trainer {versions['bundle_trainer']}, {libraries} and Python {versions['python']}."
    if record.has_own_bundle or metadata.get("name") == "auto":
        cases = "the training cases" if record.has_own_bundle else "scans beforehand, which may have been these"
        yield f"bundle_trainer planned the configuration from {cases}."
        return
    authors = metadata.get("authors")
    is_credited = authors not in (None, "", [], "Not stated")
    by = f" by {', '.join(map(str, authors)) if isinstance(authors, list) else authors}" if is_credited else ""
    name = f"{metadata.get('name') or record.bundle.name} {metadata.get('version') or ''}".strip()
    yield f"The configuration is from the MONAI bundle {name}{by.rstrip('.')}."
    if (record.weights.source or record.weights.loaded) and not record.settings.weights and metadata.get("data_source"):
        yield f"The bundle gives this as the source of its own data: {str(metadata['data_source']).rstrip('.')}."


def _short(weights: Path) -> Path:
    """`models/model.pt` tells nothing without the run or the bundle that it lies in."""
    return Path(*weights.parts[-3:]) if weights.parent.name == "models" else Path(weights.name)


def _span(counts: Sequence[int], noun: str) -> str:
    low, high = min(counts), max(counts)
    return plural(high, noun) if low == high else f"{low:,} to {high:,} {noun}s"
