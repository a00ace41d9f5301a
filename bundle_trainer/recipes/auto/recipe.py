"""What the planner is given besides the cohort, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bundle_trainer.recipes.auto.networks import Network


@dataclass(frozen=True)
class Budget:
    """`pace` is the work that one device does in a second, as `Network.work` counts it. `memory` is in bytes.

    Without `seconds`, the cohort decides how long to train, and the pace only tells how long that will take.
    """

    device: Literal["cpu", "cuda", "mps"]
    pace: float
    memory: float
    seconds: float | None = None
    devices: int = 1
    bfloat16: bool = False


@dataclass(frozen=True)
class Choice:
    """One decision: its reason in a few sentences, and the values that it gives to ids of the config."""

    topic: str
    reason: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """`seconds` is how long its training should take. `smooths_labels`: masks are resampled class by class."""

    choices: tuple[Choice, ...]
    network: Network
    seconds: float
    smooths_labels: bool

    @property
    def values(self) -> dict[str, Any]:
        return {id: value for choice in self.choices for id, value in choice.values.items()}
