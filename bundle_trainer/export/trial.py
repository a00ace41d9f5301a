"""Try an export before it is written: run its card's command under stock MONAI, and compare with `bt predict`."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from bundle_trainer import failures
from bundle_trainer.bundle.ensemble import fold_files, weight_files
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.names import paths
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit, listening
from bundle_trainer.export.file_trial import further_files, predict_with
from bundle_trainer.export.inputs import InputLayout, odd_case, place_case, synthetic_case
from bundle_trainer.export.programs import write_programs
from bundle_trainer.export.stock import StockFailure, run_stock
from bundle_trainer.export.usage import IMAGES, RESULTS, Usage
from bundle_trainer.inference.predictor import Predictor, joint_model
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_network, inside
from bundle_trainer.tasks.comparison import Agreement, Comparison, Predictions
from bundle_trainer.wording import plural

_ODD = "odd"
Cases = Mapping[str, Mapping[str, Any]]
# Plans a fine-tuning of the bundle in a folder, and returns the model that it would give.
Planner = Callable[[Path], Model]


@dataclass(frozen=True)
class ExportCheck:
    """What came of a trial. docs/export.md describes the fields, which scripts read."""

    outcome: Literal["agrees", "inconclusive", "untried", "wrong", "skipped"]
    reason: str | None = None
    agreement: float | None = None
    cases: int = 0
    synthetic: bool = False
    converted: bool = False
    balanced: bool = False
    fine_tunes: bool | None = None
    files: Mapping[str, float] = field(default_factory=dict)


def check_export(
    models: Sequence[Model], split: Split, root: Path, usage: Usage, device: torch.device, plan: Planner
) -> ExportCheck:
    """The trial works in a copy of `root`, so that nothing of it stays in the export."""
    try:
        with TemporaryDirectory(prefix="bt-export-") as scratch:
            copy = shutil.copytree(root, Path(scratch).resolve() / "bundle")
            planned = _try_fine_tuning(models[0], copy, plan)
            if planned.fine_tunes is False:
                return planned
            return replace(_try_prediction(models, split, copy, usage, device), fine_tunes=planned.fine_tunes)
    except OSError as error:  # Such as a full temporary folder, which says nothing about the export.
        return ExportCheck("untried", str(error)[:400])


def report(trial: ExportCheck, model: Model) -> None:
    """Tell the outcome in an event whose values hold `trial`, and refuse an export that proved wrong."""
    values = {"trial": asdict(trial)}
    if trial.outcome == "wrong":
        error = InputError(
            f"The export failed its check, and was not written: {trial.reason}\n"
            "To write it regardless and correct it by hand, pass --no-check."
        )
        error.details = dict(values)
        emit("failure", str(error), **values)
        raise error
    if trial.outcome == "agrees":
        emit("notice", _success(trial, model), **values)
    elif trial.outcome == "skipped":
        emit("notice", "The export was not checked, because of --no-check.", **values)
    elif trial.outcome == "untried":
        emit(
            "warning", f"The export could not be tried here, so try it before you rely on it. {trial.reason}", **values
        )
    else:
        emit("warning", f"The export runs under stock MONAI, but its agreement proves little: {trial.reason}", **values)


def _success(trial: ExportCheck, model: Model) -> str:
    cases = plural(trial.cases, "synthetic case" if trial.synthetic else "case")
    unit = model.task.comparison(model.labels).unit
    text = f"Under stock MONAI, on {cases}, the export agrees with `bt predict` in {trial.agreement:.2%} of {unit}."
    if trial.files:
        text += f" So does {', '.join(f'{file} in {share:.2%}' for file, share in trial.files.items())}."
    if trial.balanced:
        text += " The trained weights give one class throughout there, so both ran with the last layer's bias shifted."
    if trial.converted:
        text += " MONAI does not read your files as `bt` does, so it got them in the form that the card names."
    return text


def _try_fine_tuning(model: Model, root: Path, plan: Planner) -> ExportCheck:
    """Tell in `fine_tunes` whether the exported training config can start from the exported weights."""
    try:
        planned = plan(root)
        if planned.inference.config and planned.evidence.network == model.evidence.network:
            with inside(planned):
                build_network(planned, torch.device("cpu"))
    except InputError as error:
        if lack := failures.lack(error):
            emit("warning", f"A fine-tuning of the export could not be planned here. {lack}")
            return ExportCheck("untried")
        return ExportCheck("wrong", f"it cannot be fine-tuned. {error}".replace(f"{root}/", ""), fine_tunes=False)
    return ExportCheck("untried", fine_tunes=True)


def _try_prediction(
    models: Sequence[Model], split: Split, root: Path, usage: Usage, device: torch.device
) -> ExportCheck:
    model = joint_model(models)
    if not usage.layout:
        return ExportCheck("untried", _why_not_comparable(model))
    comparison = model.task.comparison(model.labels)
    cases, trial = _lay_out_cases(model, split, usage.layout, root / IMAGES, comparison.cases)
    try:
        with inside(model):
            predictor = Predictor(models, device)
            expected, is_balanced = _telling_predictions(predictor, cases, comparison)
            first_alone = _of_first_fold(predictor, cases)
            odd = _at_odd_size(predictor, cases, usage.layout, root) if usage.formats and model.labels.are_masks else {}
    except InputError as error:
        reason = f"`bt predict` fails on {'a synthetic case' if trial.synthetic else 'a case of the run'}. {error}"
        if trial.synthetic or failures.lack(error) or _needs_further_fields(model, split, device):
            return replace(trial, outcome="untried", reason=reason)
        return replace(trial, outcome="wrong", reason=reason)
    if is_balanced:
        _replace_weights(root, predictor.backend.networks)
        with listening(lambda event: None):
            files = (root / file for file in weight_files(len(models)))
            write_programs(usage.formats, [model.replace(weights=file) for file in files], root)
    trial = replace(trial, balanced=is_balanced, cases=len(expected) + len(odd))

    def compared() -> Agreement:
        each = [comparison(part, root / RESULTS) for part in (expected, odd) if part]
        return min(each, key=lambda one: (one.difference is None, one.share))

    try:
        run_stock(usage.predict_command, root, device)
    except StockFailure as failure:
        return _failed(trial, failure, "under stock MONAI, the command on its card fails.")
    agreement = compared()
    trial = replace(trial, agreement=agreement.share)
    if agreement.difference:
        return replace(trial, outcome="wrong", reason=f"under stock MONAI, {agreement.difference}.")
    # The folds may be so alike that one of them alone would pass.
    if first_alone and comparison(first_alone, root / RESULTS).share > comparison(expected, root / RESULTS).share:
        return replace(trial, outcome="wrong", reason="under stock MONAI, it is nearer to fold 0 than to the average.")
    for file in further_files(usage):
        try:
            predict_with(file, model, usage, [*expected, *odd], root, device)
        except StockFailure as failure:
            return _failed(trial, failure, f"{file} fails on a case.")
        agreement = compared()
        trial = replace(trial, files={**trial.files, file: agreement.share})
        if agreement.difference:
            return replace(trial, outcome="wrong", reason=f"with {file}, {agreement.difference}.")
    if not comparison.can_fail(expected):
        return replace(trial, outcome="inconclusive", reason="the network gives one class throughout the check.")
    return replace(trial, outcome="agrees")


def _failed(trial: ExportCheck, failure: StockFailure, what: str) -> ExportCheck:
    if failure.lack:
        return replace(trial, outcome="untried", reason=failure.lack)
    return replace(trial, outcome="wrong", reason=f"{what} {failure}")


def _at_odd_size(predictor: Predictor, cases: Cases, layout: InputLayout, root: Path) -> Predictions:
    """Add a case of odd size to the images, unless the model takes no such, and return what `bt predict` gives."""
    try:
        fields = odd_case(layout, root / IMAGES, next(iter(cases)), _ODD)
        return {_ODD: predictor.predict_fields(fields)} if fields else {}
    except (InputError, RuntimeError, ValueError):
        for file in (root / IMAGES).glob(f"{_ODD}*"):
            file.unlink()
        return {}


def _why_not_comparable(model: Model) -> str:
    if not model.task.known or model.routes.inputs != ("image",):
        return "`bt predict` cannot run this model, so there is nothing to compare it with."
    if not model.inference.config:
        return "It has no inference config."
    return "Its inference config has no evaluator, so `bt` cannot tell how it reads and writes files."


def _lay_out_cases(
    model: Model, split: Split, layout: InputLayout, folder: Path, count: int
) -> tuple[Cases, ExportCheck]:
    """Fill `folder` for the export. Return the same cases for `bt predict`, with the files as the user has them."""
    folder.mkdir(exist_ok=True)
    cases: dict[str, Mapping[str, Any]] = {}
    converted = False
    for case in _cases_at_hand(model, split):
        name = f"trial{len(cases)}"
        try:
            converted |= place_case(model, case.fields, layout, folder, name)
        except (InputError, PermissionError):  # It is damaged by now, or the layout cannot hold it.
            continue
        cases[name] = {key: case.fields[key] for key in (*layout.counts, "spacing") if key in case.fields}
        if len(cases) == count:
            break
    if cases:
        return cases, ExportCheck("untried", cases=len(cases), converted=converted)
    cases = {f"trial{seed}": synthetic_case(model, layout, folder, f"trial{seed}", seed) for seed in range(count)}
    return cases, ExportCheck("untried", cases=count, synthetic=True)


def _cases_at_hand(model: Model, split: Split) -> list[Case]:
    """Return the run's cases whose files still exist. An example of each class comes first, the rarest leading."""
    shares = sorted(model.profile.classes if model.profile else (), key=lambda share: share.cases)
    rank = {share.example: place for place, share in enumerate(shares)}

    def exists(case: Case) -> bool:
        files = [paths(case.fields.get(key)) for key in model.inference.fields]
        return all(files) and all(Path(file).exists() for each in files for file in each)

    return sorted(filter(exists, (*split.val, *split.train)), key=lambda case: rank.get(case.name, len(shares)))


def _needs_further_fields(model: Model, split: Split, device: torch.device) -> bool:
    """Tell whether `bt predict` works once it has the fields that no image file holds, such as clicks."""
    try:
        with inside(model):
            Predictor([model], device, speed="off").predict_fields(_cases_at_hand(model, split)[0].fields)
    except InputError:
        return False
    return True


def _telling_predictions(predictor: Predictor, cases: Cases, comparison: Comparison) -> tuple[Predictions, bool]:
    """Return what `bt predict` gives, and whether the predictor's networks had to be changed for it.

    A barely trained network gives one class throughout, and so would almost any wrong export of it. Taking each
    output's mean off its bias makes the classes follow the image.
    """
    means: list[torch.Tensor] = []
    predictor.watch(lambda data, logits: means.append(logits.reshape(logits[0].shape[0], -1).mean(1)))
    trained = {name: predictor.predict_fields(fields) for name, fields in cases.items()}
    if comparison.can_fail(trained):
        return trained, False
    mean, parameters = (
        torch.stack(means).mean(0),
        [dict(each.named_parameters()) for each in predictor.backend.networks],
    )
    names = [name for name, each in parameters[0].items() if name.endswith("bias") and each.shape == mean.shape]
    for name in reversed(names[-3:]):  # A network may have further heads that it uses only in training.
        before = [(own[name], own[name].data.clone()) for own in parameters]
        for bias, _ in before:
            bias.data -= mean.to(bias)
        balanced = {case: predictor.predict_fields(fields) for case, fields in cases.items()}
        if comparison.can_fail(balanced):
            return balanced, True
        for bias, values in before:
            bias.data.copy_(values)
    return trained, False


def _of_first_fold(ensemble: Predictor, cases: Cases) -> Predictions | None:
    if len(ensemble.backend.networks) == 1:
        return None
    alone = Predictor([ensemble.model], ensemble.device)
    alone.backend.networks = ensemble.backend.networks[:1]
    return {name: alone.predict_fields(fields) for name, fields in cases.items()}


def _replace_weights(root: Path, networks: Sequence[torch.nn.Module]) -> None:
    """Each file keeps its own keys, so that keys which stock MONAI cannot match still show."""
    for network, file in zip(networks, weight_files(len(networks)), strict=True):
        state, exported = network.state_dict(), torch.load(root / file, map_location="cpu", weights_only=True)
        torch.save({name: state.get(name, tensor).cpu() for name, tensor in exported.items()}, root / file)
    if len(networks) > 1:
        shutil.copyfile(root / weight_files(1)[0], root / fold_files(1)[0])
