"""Say where a run's time went, which one setting would save most of it, and whether its score has levelled off."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.runs.record import Record

ACTIVITIES = ("start-up", "caching", "data", "compute", "validation", "saving")
# A score that is within this share of the best has gained nothing worth more training.
_LEVEL = 0.005
# A shorter training is not worth other hardware.
_LONG_SECONDS = 300


def shares(record: Record) -> dict[str, float]:
    total = sum(record.seconds.values())
    return {name: record.seconds.get(name, 0) / total for name in ACTIVITIES} if total else {}


def advice(record: Record, interval_id: str | None = None) -> str | None:
    """`interval_id` is the id in the bundle's config that sets the epochs between validations."""
    share, settings, device = shares(record), record.settings, record.compute.device
    if settings.speed == "off":
        return "Drop --speed off."
    remedies = {
        "data": "Raise --workers: the network waits for its batches." if device != "cpu" else None,
        "validation": f"Validate less often, with --set '{interval_id}=5'."
        if interval_id and record.epochs_done > 5
        else None,
        "saving": "Save less often, with --checkpoint-every 10, or put --out on a faster disk.",
    }
    worth = {name: share[name] for name, remedy in remedies.items() if remedy and share.get(name, 0) > 0.2}
    if worth:
        return str(remedies[max(worth, key=lambda name: worth[name])])
    if record.seconds.get("compute", 0) < _LONG_SECONDS:
        return None
    if device == "cpu":
        return "Train on a GPU, with --gpus." if settings.device == "cpu" else "Train on a machine with a GPU."
    return "Try --speed max." if settings.speed == "safe" else "Add GPUs, with --gpus."


def level_since(record: Record, rows: Sequence[Mapping[str, Any]]) -> int | None:
    """Return the epoch after which the score has hardly improved, if that holds for most of the run.

    It also holds if that was the first of several validations, or if `--patience` has run out.
    """
    if not (best := record.best):
        return None
    scores = {row["epoch"]: row[best.metric] for row in rows if isinstance(row.get(best.metric), int | float)}
    since = min((at for at, own in scores.items() if abs(own - best.value) <= _LEVEL * abs(best.value)), default=None)
    if since is None or since == max(scores):
        return None
    is_level = 2 * since <= record.epochs_done or since == min(scores) or record.stopped_by == "--patience"
    return since if is_level else None
