"""Watch what a bundle's own code loads, from the building of its networks until its trainer has started."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch

from bundle_trainer.bundle.code import normal_id
from bundle_trainer.compat.monai import watching_builds
from bundle_trainer.compat.torch import watching_state_dicts
from bundle_trainer.worker.weights.own_progress import ProgressGuard
from bundle_trainer.worker.weights.own_weights import WeightWatch


class OwnLoads:
    """Sees each object as MONAI builds it, before any statement or handler can have loaded into it."""

    def __init__(self) -> None:
        self.weights, self.progress = WeightWatch(), ProgressGuard()
        self._builds, self._state_dicts = ExitStack(), ExitStack()

    def watch(self, network_ids: Collection[str]) -> None:
        """`network_ids` are the ids that make up the trained network."""

        def after_build(id: str, built: Any) -> None:
            self.undo_progress()
            self.progress.note(built)
            if isinstance(built, torch.nn.Module) and normal_id(id) in network_ids:
                self.weights.note_layers(built)

        self._builds.enter_context(watching_builds(after_build))
        self._state_dicts.enter_context(watching_state_dicts(lambda state: self.weights.note_read(None, state)))

    def undo_progress(self) -> None:
        self.progress.check(self.weights.has_read)

    def stop_watching_builds(self) -> None:
        self._builds.close()

    def close(self) -> None:
        self._builds.close()
        self._state_dicts.close()
        self.weights.close()
