"""Say where a run's time went, and which one setting would save most of it."""

from bundle_trainer.runs.record import Record

ACTIVITIES = ("start-up", "caching", "data", "compute", "validation", "saving")


def shares(record: Record) -> dict[str, float]:
    total = sum(record.seconds.values())
    return {name: record.seconds.get(name, 0) / total for name in ACTIVITIES} if total else {}


def advice(record: Record, interval_id: str | None = None) -> str:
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
    if share.get("start-up", 0) + share.get("caching", 0) > 0.5:
        return "None: most of this short run was spent once, on starting."
    if device == "cpu":
        return "Train on a GPU, with --gpus."
    return "Try --speed max." if settings.speed == "safe" else "Add GPUs, with --gpus."
