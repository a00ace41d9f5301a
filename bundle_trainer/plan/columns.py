"""Make a bundle take findings or measurements as a list has them, and leave unknown findings out."""

from collections.abc import Iterator, Sequence

from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.transforms import inserted, loader_steps
from bundle_trainer.data.case import Case
from bundle_trainer.data.columns import UNKNOWN
from bundle_trainer.plan.draft import Change, Draft, warning
from bundle_trainer.tasks.expectations import changing_values

_MODULE = "bundle_trainer.components.columns"
_AS_TENSOR = {"_target_": f"{_MODULE}.LabelRowd", "keys": "label"}


def fit_columns(draft: Draft) -> Iterator[Change]:
    """A self-configured bundle does all this itself, and says so in its metadata."""
    config, ids, task = draft.config, draft.ids, draft.task
    if not task.label_has_columns or head.described(draft.bundle.metadata, "outputs").get("unknown_label") == UNKNOWN:
        return
    for step in changing_values(loader_steps(config, ids.train_loader))[:1]:
        yield warning(f"`{step.id}` ({step.name}) may change the labels. The predictions are of what it gives.")
    for loader in (ids.train_loader, ids.val_loader):
        steps = loader_steps(config, loader)
        if steps and not any(step.changes("label") for step in steps):
            yield Change("each label becomes a row of floats", inserted(config, steps[0].id, _AS_TENSOR, after=True))
    if loss := config.get(id := f"{ids.trainer}#loss_function"):
        options = {"skips_unknown": task.label_kind == "findings", "activated": task.activated}
        fitted = {"_target_": f"{_MODULE}.ColumnLoss", "loss": loss, **options}
        yield Change("the loss gets labels of the outputs' shape, and only those that are known", {id: fitted})
    if _has_unknown(draft, draft.split.train):
        metrics = [f"{ids.trainer}#{name}" for name in ("key_train_metric", "additional_metrics")]
        if edits := {id: None for id in metrics if config.get(id)}:
            yield warning("The bundle's training metrics would count blank cells, so they are left out.", edits)
    if ids.evaluator and _has_unknown(draft, draft.split.val):
        reason = "The bundle's metrics would count blank cells, so the AUC of the known ones takes their place."
        yield warning(reason, _scoring_known_cells(draft))


def _has_unknown(draft: Draft, cases: Sequence[Case]) -> bool:
    labels = (case.fields.get("label") for case in cases if draft.task.label_kind == "findings")
    return any(isinstance(label, list) and UNKNOWN in label for label in labels)


def _scoring_known_cells(draft: Draft) -> dict[str, object]:
    evaluator = draft.ids.evaluator
    defaults = {f"{evaluator}#additional_metrics": None, f"{evaluator}#metric_cmp_fn": code.HIGHER_IS_BETTER}
    for saver in draft.ids.savers:
        defaults |= {f"{saver}#key_metric_name": None, f"{saver}#key_metric_negative_sign": None}
    metric = {f"{evaluator}#key_val_metric": {"val_auc": {"_target_": f"{_MODULE}.KnownCellsAUC"}}}
    return {**{id: value for id, value in defaults.items() if id in draft.config}, **metric}
