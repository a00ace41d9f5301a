"""Give a run its start: the right weights, whoever loads them, and the first epoch of a fresh schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from monai.bundle import ConfigParser
from monai.handlers import CheckpointLoader

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.merge import read_mapping
from bundle_trainer.compat.ignite import detach, handlers_of
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.components.parts import unwrap
from bundle_trainer.errors import InputError
from bundle_trainer.events import Kind, emit
from bundle_trainer.model.weights import load_weights
from bundle_trainer.rewriting.adapt import kept_rows
from bundle_trainer.runs.record import Adaptation, Record, Weights
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.own_weights import HOLDS_PROGRESS, LoadedWeights, name_of_progress


@dataclass
class Transfer:
    """Fits one tensor at a time. `class_axes` tells along which axes each tensor of the head counts the classes."""

    adaptation: Adaptation
    before: Sequence[str]
    class_axes: dict[str, list[int]]
    fitted: dict[str, str] = field(default_factory=dict)

    def __call__(self, name: str, found: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
        axes = self.class_axes.get(name, [])
        if found.ndim != fresh.ndim:
            return found
        channels = self.adaptation.channels
        if channels and found.ndim > 2 and 1 not in axes and fresh.shape[1] == channels != found.shape[1]:
            found, self.fitted[name] = spread_channels(found, channels), "channels"
        shape = [len(self.before) if axis in axes else size for axis, size in enumerate(fresh.shape)]
        if axes and list(found.shape) == shape and tuple(self.before) != self.adaptation.names:
            found = carry_rows(found, fresh, axes, kept_rows(self.before, self.adaptation.names))
            self.fitted[name] = "classes"
        return found

    def describe(self) -> str:
        lines = []
        if tensors := [name for name, why in self.fitted.items() if why == "classes"]:
            rows = dict(zip(self.adaptation.names, kept_rows(self.before, self.adaptation.names), strict=True))
            kept = ", ".join(name for name, row in rows.items() if row is not None) or "no class"
            reset = ", ".join(name for name, row in rows.items() if row is None) or "none"
            lines.append(f"head: kept {kept}; reset {reset}; in {', '.join(tensors)}")
        if tensors := [name for name, why in self.fitted.items() if why == "channels"]:
            lines.append(f"adapted to {self.adaptation.channels} input channels: {', '.join(tensors)}")
        return "".join(f"\n  {line}" for line in lines)


def transfer(record: Record, config: Config, network: torch.nn.Module, source: Path) -> Transfer | None:
    """Return what fits the weights in `source` to this run's network, if the run changes its classes or channels."""
    if (adaptation := record.adaptation) is None:
        return None
    if not adaptation.names:
        return Transfer(adaptation, (), {})
    before = adaptation.before
    if record.settings.weights:
        # A run or a bundle names the classes of its weights. Other files are taken to be of the size that they have.
        files = [file for name in ("", "configs") if (file := source.parent.parent / name / "metadata.json").is_file()]
        if files and source.parent.name == "models":
            before = head.output_names(read_mapping(files[0]), None)
        elif len(before) == len(adaptation.names):
            before = adaptation.names
    return Transfer(adaptation, before, _class_axes(config, record.ids.network, network))


def _class_axes(config: Config, id: str, network: torch.nn.Module) -> dict[str, list[int]]:
    """Build the network with one more class, and see what grows. A size alone may equal the count by chance."""
    probe = Config(config.content)
    count = str(head.size_id(probe, id, head.OUTPUTS))
    probe[count] = probe.value(count) + 1
    with own_generators():
        grown = ConfigParser(probe.content).get_parsed_content(str(head.definition(probe, id))).state_dict()
    axes = {
        name: [axis for axis, size in enumerate(tensor.shape) if size != grown[name].shape[axis]]
        for name, tensor in network.state_dict().items()
        if name in grown and isinstance(tensor, torch.Tensor)
    }
    return {name: found for name, found in axes.items() if found}


def carry_rows(
    found: torch.Tensor, fresh: torch.Tensor, axes: Sequence[int], rows: Sequence[int | None]
) -> torch.Tensor:
    """Return `fresh` with the old values of each class that stays."""
    new = torch.tensor([place for place, row in enumerate(rows) if row is not None], dtype=torch.long)
    old = torch.tensor([row for row in rows if row is not None], dtype=torch.long)
    kept = found.to(fresh.dtype)
    for axis in axes:
        kept = kept.index_select(axis, old)
    # In a layer from classes to classes, a kept class does not yet listen to the new ones.
    for axis in axes[1:]:
        kept = kept.new_zeros(*kept.shape[:axis], len(rows), *kept.shape[axis + 1 :]).index_copy(axis, new, kept)
    return fresh.detach().cpu().index_copy(axes[0], new, kept)


def spread_channels(kernel: torch.Tensor, channels: int) -> torch.Tensor:
    """Share out or add up a kernel's input channels, so that it answers equal channels as it did before."""
    old = kernel.shape[1]
    if channels < old:
        return torch.stack([kernel[:, place::channels].sum(1) for place in range(channels)], 1)
    return torch.stack([kernel[:, at % old] / len(range(at % old, channels, old)) for at in range(channels)], 1)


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
            if loader_file and not loader_file.exists():
                raise InputError(
                    f"The bundle's CheckpointLoader reads {loader_file}, which is missing. Put the weights there, "
                    "name others with --weights, or pass --no-pretrained to start from scratch."
                )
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
        # A planned network names the parts that it adds to a pretrained encoder.
        added = getattr(context.network, "added_parts", ())
        has_gaps = not all(name.partition(".")[0] in added for name in match.skipped)
        self._kind = "warning" if has_gaps else "notice"
        gaps = ": the whole encoder" if match.skipped and not has_gaps else match.describe_gaps()
        details = gaps + (fit.describe() if fit else "")
        self._summary = f"loaded {len(match.tensors)} of {match.total} tensors from {source}{details}"

    def _weigh(self, own: LoadedWeights) -> None:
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

    def _level_ranks(self, own: LoadedWeights | None) -> None:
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
