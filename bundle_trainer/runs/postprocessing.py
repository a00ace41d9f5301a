"""The postprocessing that was chosen on the validation cases of a run, or of a cross-validation's folds."""

from typing import Any

from bundle_trainer.files import write_json
from bundle_trainer.runs.folder import Folder
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents

POSTPROCESSING = "postprocessing.json"


class Postprocessed(Folder):
    @property
    def marks(self) -> list[dict[str, Any]]:
        """What tells the weights of each of its runs, and the files that they were scored on."""
        raise NotImplementedError

    @property
    def kept_components(self) -> KeptComponents | None:
        """The choice, unless a run has changed since."""
        if not (self.folder / POSTPROCESSING).exists():
            return None
        stored = self.read(POSTPROCESSING)
        return KeptComponents.from_json(stored) if stored["folds"] == self.marks else None

    @property
    def has_outdated_components(self) -> bool:
        return (self.folder / POSTPROCESSING).exists() and self.kept_components is None

    def store_components(self, components: KeptComponents) -> None:
        write_json(self.folder / POSTPROCESSING, components.to_json() | {"folds": self.marks})
