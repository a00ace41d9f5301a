"""Carry weights over to a network with other classes or input channels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from monai.bundle import ConfigParser

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.merge import read_mapping
from bundle_trainer.plan.adapt import kept_rows
from bundle_trainer.runs.record import Adaptation, Record
from bundle_trainer.worker.seeding import own_generators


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
