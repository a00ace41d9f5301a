"""Give a run its start: the right weights, whoever loads them, and the first epoch of a fresh schedule."""

from pathlib import Path

import torch
from monai.handlers import CheckpointLoader

from bundle_trainer.compat.ignite import detach, handlers_of
from bundle_trainer.components.parts import unwrap
from bundle_trainer.model.weights import load_weights
from bundle_trainer.runs.events import Kind, emit
from bundle_trainer.runs.record import Weights
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.weights.heads import transfer
from bundle_trainer.worker.weights.own_progress import HOLDS_PROGRESS, name_of_progress
from bundle_trainer.worker.weights.own_weights import Loaded


class Start:
    """The user's choice of weights wins, then what the bundle loads itself, then its `models/model.pt`.

    A bundle may load until its trainer has started, so the methods are called in turn, and only the last reports.
    """

    def __init__(self, context: WorkerContext) -> None:
        self._context, self._loads = context, context.own_loads
        self._resumes = bool(context.run.checkpoints)
        self._user_chose = bool(context.settings.weights) or not context.settings.pretrained
        self._weights = Weights(total=len(context.network.state_dict()))
        self._kind: Kind = "notice"
        self._summary = "none loaded, so training starts from the network as the bundle builds it."
        self._remarks: list[str] = []
        self._is_settled = False

    def load_weights(self) -> None:
        """Load the weights ourselves: MONAI's loader can load nothing and report success."""
        self._loads.stop_watching_builds()
        self._loads.weights.listening = False
        loader_file, key = self._take_over_loaders()
        if self._resumes:
            return
        planned = self._context.record.weights
        source = None if planned.by_bundle else planned.source
        own = self._loads.weights.loaded_into(self._context.network)
        if not self._user_chose:
            source = loader_file or (None if own and own.whole else source)
        if own and (self._user_chose or not source):
            self._weigh(own)
        if source:
            self._load(source, key)
        self._level_ranks(own)

    def watch_until_started(self) -> None:
        """Whatever changes from here on is the bundle's doing again."""
        self._loads.undo_progress()
        self._loads.weights.forget_layers()
        if not self._resumes:  # A checkpoint replaces all the weights.
            self._loads.weights.note_layers(self._context.network)
        self._loads.weights.listening = True

    def before_run(self) -> None:
        """The statement that runs the trainer may first have restored it, or have given it another loader."""
        if not self._is_settled:
            self._loads.undo_progress()
            self._keep_loaders_off_progress()

    def settle(self) -> None:
        """The trainer has started, and the bundle's handlers have had their turn."""
        if self._is_settled:
            return
        self._is_settled = True
        self._loads.undo_progress()
        if not self._resumes:
            own = self._loads.weights.loaded_into(self._context.network)
            if own:
                self._weigh(own)
            self._level_ranks(own)
            self._report()
        self._loads.close()

    def _load(self, source: Path, key: str = "model") -> None:
        context, settings = self._context, self._context.settings
        fit = transfer(context.record, context.config, context.network, source)
        match = load_weights(source, context.network, settings.min_weights_match, fit, key, settings.allow_pickle)
        self._weights = Weights(source=source, loaded=len(match.tensors), total=match.total)
        self._kind = "warning" if match.skipped else "notice"
        details = match.describe_gaps() + (fit.describe() if fit else "")
        self._summary = f"loaded {len(match.tensors)} of {match.total} tensors from {source}{details}"

    def _weigh(self, own: Loaded) -> None:
        """Undo or accept what the bundle has loaded itself."""
        total = self._weights.total
        what = f"{own.count} of {total} tensors" + (f" from {own.source}" if own.source else "")
        if self._user_chose:
            own.undo()
            option = "--weights" if self._context.settings.weights else "--no-pretrained"
            self._remarks.append(f"The bundle itself loaded {what}, which {option} has undone.")
        elif own.whole and own.source and self._context.record.adaptation:
            own.undo()
            self._load(own.source)  # This fits the head to the new classes.
        elif own.whole or not self._weights.loaded:
            self._weights = Weights(source=own.source, loaded=own.count, total=total, by_bundle=True)
            self._kind, self._summary = "notice", f"the bundle itself loaded {what}"
        else:
            self._remarks.append(f"The bundle itself then loaded {what}.")

    def _level_ranks(self, own: Loaded | None) -> None:
        """An overlay may have left the bundle's loader on rank 0 alone."""
        if any(self._context.ranks.gather(own is not None)):
            self._context.ranks.share_weights(self._context.network)

    def _report(self) -> None:
        emit(self._kind, "\n  ".join([f"Weights: {self._summary}", *self._remarks]))
        if self._context.ranks.first:
            self._context.run.update(weights=self._weights)
        progress = self._loads.progress
        if not progress.undone:
            return
        emit(
            "notice",
            f"The bundle would restore its earlier progress ({', '.join(sorted(progress.undone))}). That is left out, "
            "and this run starts at epoch 1. `bt resume` continues a run.",
        )
        for scheduler in progress.schedules_under_way():
            emit(
                "warning",
                f"The bundle builds its {type(scheduler).__name__} partway through the schedule, so that does not "
                "start afresh. Change its arguments with --set.",
            )

    def _loaders(self) -> list[CheckpointLoader]:
        return [each for each in handlers_of(self._context.trainer) if isinstance(each, CheckpointLoader)]

    def _narrow(self, loader: CheckpointLoader, dropped: list[str]) -> None:
        loader.load_dict = {name: part for name, part in loader.load_dict.items() if name not in dropped}
        if not loader.load_dict:
            detach(self._context.trainer, loader)

    def _keep_loaders_off_progress(self) -> None:
        """Undoing would come too late: MONAI's loader refuses a checkpoint of more epochs than this run has."""
        for loader in self._loaders():
            dropped = {name: part for name, part in loader.load_dict.items() if isinstance(part, HOLDS_PROGRESS)}
            self._loads.progress.undone.update(map(name_of_progress, dropped.values()))
            self._narrow(loader, list(dropped))

    def _take_over_loaders(self) -> tuple[Path | None, str]:
        """Keep MONAI's loaders off the network. Return the file that one would load all of it from, and its key."""
        self._keep_loaders_off_progress()
        network, file, key = self._context.network, None, "model"
        inner = {id(layer) for layer in network.modules()}
        for loader in self._loaders():
            modules = {
                name: unwrap(each) for name, each in loader.load_dict.items() if isinstance(each, torch.nn.Module)
            }
            whole = [name for name, module in modules.items() if module is network]
            if whole:
                file, key = Path(loader.load_path).absolute(), whole[0]
            taken = [name for name, module in modules.items() if id(module) in inner] if self._user_chose else whole
            if taken:  # Any state besides the other networks belongs to its own file's weights.
                self._narrow(loader, [*taken, *(loader.load_dict.keys() - modules.keys())])
        return file, key
