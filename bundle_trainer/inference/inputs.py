"""What a model takes as its image, and how each new one compares with that."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.facts import ImageFacts, image_facts
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.modalities import read_modalities
from bundle_trainer.data.names import paths
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model

if TYPE_CHECKING:
    from bundle_trainer.model.pipeline import Pipeline


def training_distribution(model: Model) -> TrainingDistribution:
    expected = model.spec.expected
    # The bundle's own code may add channels, so the network's count is the last resort.
    trained = model.profile.channels[0] if model.profile and model.profile.channels else None
    count = expected.channels or trained or _network_channels(model)
    namings = (model.channels, *model.channel_aliases) if model.channels else ()
    labels = model.chosen_labels or (model.classes if model.labels.are_columns else None)
    return TrainingDistribution(Channels(count, namings, model.chosen_images, labels), model.profile, expected)


def _network_channels(model: Model) -> int | None:
    return head.size(Config(model.inference.config), model.inference.parts.network, head.INPUTS)


class InputWatch:
    """Looks at each image as a pipeline reads it, so that it is read again only if the bundle has its own way."""

    def __init__(self, pipeline: "Pipeline", familiar: TrainingDistribution) -> None:
        self._pipeline, self._familiar = pipeline, familiar
        self._seen: tuple[list[str], ImageFacts] | None = None
        pipeline.on_read = self._see

    def compare(self, case: Case) -> list[Finding]:
        facts = self._facts(case.fields)
        return list(self._familiar.compare(case, facts)) if facts else []

    def misfit(self, case: Case) -> str | None:
        """Explain a failed case by its channels or dimensions, unless the transforms make those fit the network."""
        facts = self._facts(case.fields)
        if facts is None:
            return None
        if wrong := self._familiar.wrong_dimensions(facts):
            return wrong
        if wrong := self._familiar.wrong_channels(facts):
            with suppress(Exception):
                if len(self._pipeline.load(case.fields).image) == _network_channels(self._pipeline.model):
                    return None
        return wrong

    def _see(self, scan: Scan, files: list[str]) -> None:
        self._seen = files, image_facts(scan, files, order="K")

    def _facts(self, fields: Mapping[str, Any]) -> ImageFacts | None:
        files = paths(fields.get("image"))
        if self._seen and self._seen[0] == files:
            return self._seen[1]
        try:
            return image_facts(read_modalities(files, self._pipeline.model.align_images), files) if files else None
        except InputError:
            return None  # A format that only the bundle reads, or a fault that prediction names.
