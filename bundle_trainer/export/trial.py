"""Try an export before it is written: run its card's command under stock MONAI, and compare with `bt predict`."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from bundle_trainer import failures
from bundle_trainer.bundle.ensemble import weight_files
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.names import paths
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.export.inputs import InputLayout, place_case, synthetic_case
from bundle_trainer.export.usage import IMAGES, RESULTS, Usage
from bundle_trainer.inference.predictor import Predictor, joint_model
from bundle_trainer.machine import run_captured
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_network, inside
from bundle_trainer.tasks.comparison import Comparison, Predictions
from bundle_trainer.wording import plural

_NOT_INSTALLED = "raise ModuleNotFoundError(\"No module named 'bundle_trainer'\", name='bundle_trainer')\n"
_ERROR_LINE = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)\b.*)", re.MULTILINE)
Cases = Mapping[str, Mapping[str, Any]]
# Plans a fine-tuning of the bundle in a folder, and returns the model that it would give.
Planner = Callable[[Path], Model]


class StockFailure(Exception):
    """The command failed. `lack` is what this machine lacks, if that is the reason."""

    def __init__(self, cause: str, lack: str | None) -> None:
        super().__init__(cause)
        self.lack = lack


def run_stock(command: Sequence[str], root: Path, device: torch.device) -> None:
    """The command's first word, `python`, stands for this interpreter."""
    with TemporaryDirectory() as shadow:
        Path(shadow, "bundle_trainer.py").write_text(_NOT_INSTALLED, encoding="utf-8")
        inherited = [
            str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([shadow, *inherited])}
        if device.type != "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        done = run_captured([sys.executable, *command[1:]], cwd=root, env=environment)
    if done.returncode == -signal.SIGKILL:
        raise StockFailure("It was killed.", "The system killed its process, as it does when memory runs out.")
    if done.returncode:
        raise _failure(done.stderr, done.returncode)


def _failure(log: str, code: int) -> StockFailure:
    """Python prints the innermost error first, and MONAI's layers after it."""
    errors = _ERROR_LINE.findall(log[max(log.find("Traceback"), 0) :])
    if not errors:
        return StockFailure(f"It ended with code {code}. {log.strip()[-300:]}", None)
    text = "\n".join(errors)
    if "bundle_trainer" in text and "ModuleNotFoundError" in text:
        lack: str | None = "Its configs or scripts need bundle_trainer itself."
    elif optional := next((error for error in errors if error.startswith("OptionalImportError")), None):
        lack = failures.lack(RuntimeError(text)) or f"It needs a package that is missing. {optional[:300]}"
    else:
        lack = failures.lack(RuntimeError(text))
    telling = [error for error in errors if "applying transform" not in error and "Caught " not in error]
    return StockFailure((telling or errors)[0][:400], lack)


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
    except InputError as error:
        reason = f"`bt predict` fails on {'a synthetic case' if trial.synthetic else 'a case of the run'}. {error}"
        if trial.synthetic or failures.lack(error) or _needs_further_fields(model, split, device):
            return replace(trial, outcome="untried", reason=reason)
        return replace(trial, outcome="wrong", reason=reason)
    if is_balanced:
        _replace_weights(root, predictor.backend.networks)
        trial = replace(trial, balanced=True)

    try:
        run_stock(usage.predict_command, root, device)
    except StockFailure as failure:
        if failure.lack:
            return replace(trial, outcome="untried", reason=failure.lack)
        return replace(trial, outcome="wrong", reason=f"under stock MONAI, the command on its card fails. {failure}")
    agreement = comparison(expected, root / RESULTS)
    trial = replace(trial, agreement=agreement.share)
    if agreement.difference:
        return replace(trial, outcome="wrong", reason=f"under stock MONAI, {agreement.difference}.")
    # The folds may be so alike that one of them alone would pass.
    if first_alone and comparison(first_alone, root / RESULTS).share > agreement.share:
        return replace(trial, outcome="wrong", reason="under stock MONAI, it is nearer to fold 0 than to the average.")
    if not comparison.can_fail(expected):
        return replace(trial, outcome="inconclusive", reason="the network gives one class throughout the check.")
    return replace(trial, outcome="agrees")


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
        cases[name] = {field: case.fields[field] for field in (*layout.counts, "spacing") if field in case.fields}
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
        files = [paths(case.fields.get(field)) for field in model.inference.fields]
        return all(files) and all(Path(file).exists() for each in files for file in each)

    return sorted(filter(exists, (*split.val, *split.train)), key=lambda case: rank.get(case.name, len(shares)))


def _needs_further_fields(model: Model, split: Split, device: torch.device) -> bool:
    """Tell whether `bt predict` works once it has the fields that no image file holds, such as clicks."""
    try:
        with inside(model):
            Predictor([model], device, quick=False).predict_fields(_cases_at_hand(model, split)[0].fields)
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
