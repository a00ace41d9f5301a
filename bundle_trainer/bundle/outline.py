"""Read what can be told of a bundle that has no trainer, from the ids that such bundles usually have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.merge import merge
from bundle_trainer.bundle.requirements import missing_packages

# The last two are where Auto3DSeg's templates save theirs.
_WEIGHTS = ("models/model.pt", "model/model.pt", "model_fold*/best_metric_model.pt")


@dataclass(frozen=True)
class Outline:
    root: Path
    config: Config
    migrations: tuple[str, ...]

    @classmethod
    def read(cls, root: Path, files: Sequence[Path], overrides: Mapping[str, Any]) -> Self:
        config, overridden, migrations = merge(files, overrides, root)
        if "bundle_root" not in overridden:
            config["bundle_root"] = code.literal(str(root))
        return cls(root, config, migrations)

    @property
    def network(self) -> str | None:
        """The id of the network."""
        return self._outermost("network") or self._outermost("network_def")

    @property
    def epochs(self) -> int | None:
        return self._number("max_epochs") or self._number("num_epochs")

    @property
    def inputs(self) -> dict[str, dict[str, Any]]:
        """The network's input, in the form that a bundle's metadata gives it."""
        known = {
            "modality": self._value("modality"),
            "num_channels": self.network and head.size(self.config, self.network, head.INPUTS),
            "spatial_shape": self._value("roi_size"),
        }
        described = {name: value for name, value in known.items() if value}
        return {"image": described} if described else {}

    @property
    def classes(self) -> list[str]:
        count = head.size(self.config, self.network, head.OUTPUTS) if self.network else None
        names = self._value("class_names")
        if isinstance(names, list) and count in (len(names), len(names) + 1):
            return [*(["background"] if count > len(names) else []), *map(str, names)]
        return list(head.output_names({}, count))

    @property
    def weights(self) -> Path | None:
        return next((file for pattern in _WEIGHTS for file in sorted(self.root.glob(pattern))), None)

    def missing_packages(self) -> list[str]:
        return missing_packages(self.root, self.config, *self.config.content)

    def _outermost(self, name: str) -> str | None:
        ids = [id for id, _ in self.config.walk() if id.rpartition("#")[2] == name]
        return min(ids, key=lambda id: id.count("#"), default=None)

    def _value(self, name: str) -> Any:
        id = self._outermost(name)
        return self.config.value(id) if id else None

    def _number(self, name: str) -> int | None:
        value = self._value(name)
        return value if isinstance(value, int) else None
