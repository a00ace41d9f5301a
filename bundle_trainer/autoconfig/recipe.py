"""What the planner is given besides the cohort, and what it returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bundle_trainer.autoconfig.networks import Architecture


@dataclass(frozen=True)
class Budget:
    """`pace` is the work that one device does in a second, as `Architecture.work` counts it. `memory` is in bytes.

    Without `seconds`, the cohort decides how long to train, and the pace only tells how long that will take.
    `amp` allows float16 on a GPU. `cores` fill the cache, which has room for `cache` bytes.
    """

    device: Literal["cpu", "cuda", "mps"]
    pace: float
    memory: float
    seconds: float | None = None
    devices: int = 1
    bfloat16: bool = False
    amp: bool = True
    cores: int = 8
    cache: float = math.inf

    @property
    def bfloat16_on(self) -> str | None:
        return None if not self.bfloat16 else "gpu" if self.device == "cuda" else "cpu"

    @property
    def in_float16(self) -> bool:
        return self.device == "cuda" and self.amp and not self.bfloat16


@dataclass(frozen=True)
class Choice:
    """One decision: its reason in a few sentences, and the values that it gives to ids of the config.

    The terminal shows its `summary`, which is the outcome in a few words, or else the whole reason.
    """

    topic: str
    reason: str
    values: Mapping[str, Any]
    summary: str = ""


def choose_precision(budget: Budget) -> Choice:
    kind = "bfloat16" if budget.bfloat16 else "float16" if budget.in_float16 else "float32"
    reason = f"Training is in {kind}{', which the device computes natively' * (kind != 'float32')}."
    if budget.amp and budget.device == "cuda":
        reason += " Validation and prediction are in float16 on a GPU."
    return Choice("Precision", reason, {"amp": budget.amp, "bfloat16_on": budget.bfloat16_on}, kind)


@dataclass(frozen=True)
class Recipe:
    """`seconds` is how long its training should take. `smooths_labels`: masks are resampled class by class."""

    choices: tuple[Choice, ...]
    network: Architecture
    seconds: float
    smooths_labels: bool

    @property
    def values(self) -> dict[str, Any]:
        return {id: value for choice in self.choices for id, value in choice.values.items()}
