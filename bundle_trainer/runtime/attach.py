"""The statement in `config.json` just before the trainer runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bundle_trainer.training.worker.attach import attach_to_engines
from bundle_trainer.training.worker.context import context_of


def attach(folder: str, device: torch.device, built: Mapping[str, Any], every_rank: Sequence[Any]) -> None:
    attach_to_engines(context_of(folder), device, built, every_rank)
