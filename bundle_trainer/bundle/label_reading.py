"""How an export's labels are read: which values count as one of its classes, and which are ignored."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

# Among what the metadata says of the outputs.
LABEL_READING = "label_reading"
# The `_desc_` of a step that `bt` skips, since it makes ignored voxels 0 as it loads them.
STOPS_AT_ZERO = "In these masks 0 is not drawn. MONAI cannot ignore that, and must not learn it as background"


class LabelReading(BaseModel, frozen=True):
    """`label_map` leads to the export's own label values or to `ignore_label`, so applying it twice does no harm."""

    label_map: dict[int, int] = {}
    ignore_label: int | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "LabelReading":
        try:
            return cls.model_validate(head.described(metadata, "outputs").get(LABEL_READING, {}))
        except ValidationError as error:
            raise InputError(f"`{LABEL_READING}` in metadata.json is damaged. Restore it.\n{error}") from None

    def after(self, settings: Settings) -> Settings:
        """Return settings that apply the user's own map first. An ignored value of theirs stands in for this one."""
        ignored = self.ignore_label if settings.ignore_label is None else settings.ignore_label
        own = {old: ignored if new == self.ignore_label else new for old, new in self.label_map.items()}
        own = {old: new for old, new in own.items() if old != ignored}
        pairs = own | {old: own.get(new, new) for old, new in settings.label_map.items()}
        return settings.replace(label_map=pairs, ignore_label=ignored)


def skip_stop_at_zero(config: Config) -> None:
    stops = [id for id, node in config.walk() if isinstance(node, dict) and node.get("_desc_") == STOPS_AT_ZERO]
    config.update({f"{id}#_disabled_": True for id in stops})
