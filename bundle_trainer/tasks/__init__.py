"""What a network is for. Each task is a file here: frozen data without torch, whose behaviour is imported late."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from bundle_trainer.tasks.classification import Classification
from bundle_trainer.tasks.instances import Instances
from bundle_trainer.tasks.measurement import Measurement
from bundle_trainer.tasks.multi_label import MultiLabel
from bundle_trainer.tasks.segmentation import Segmentation
from bundle_trainer.tasks.task import Task

if TYPE_CHECKING:
    from bundle_trainer.scores.table import ScoreTable

TASKS: Mapping[str, type[Task]] = {
    kind.name: kind for kind in (Segmentation, Instances, Classification, MultiLabel, Measurement, Task)
}


def task_of_masks(name: str | None, overlap: bool = False) -> Task:
    """Return the task of masks that come without a bundle, given `--task`."""
    return Instances() if name == Instances.name else Segmentation(overlap)


def task_of_scores(scores: Mapping[str, Any]) -> Task:
    return TASKS[scores.get("task", Task.name)]()


def table_of_scores(scores: Mapping[str, Any]) -> "ScoreTable":
    """Return an empty table for the rows of stored scores. Their classes all count, so none is a background."""
    return TASKS[scores["task"]](overlap=True).score_table(list(scores["classes"]), 0, by_patient=False)


def store(task: Task) -> dict[str, Any]:
    return {"name": task.name, **asdict(task)}


def restore(stored: Mapping[str, Any] | Task) -> Task:
    if isinstance(stored, Task):
        return stored
    if stored.get("name") not in TASKS:
        raise ValueError(f"there is no task named {stored.get('name')}")
    return TASKS[stored["name"]](**{field: value for field, value in stored.items() if field != "name"})
