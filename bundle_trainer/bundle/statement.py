"""What a planned bundle states of itself in its metadata, so that nothing has to be guessed back from its config."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from bundle_trainer.errors import InputError

KEY = "planned"
ORIENTING = "scripts.transforms.OrientScansd"
# By `_target_`. A transform for `intensity` keeps the grid and the channels, and scales each image by itself.
Role = Literal["network", "orientation", "intensity", "crops", "augmentation", "postprocessing"]
Roles = Mapping[str, Role]


class Statement(BaseModel, frozen=True):
    """It holds only what no `--set` can outdate. A spacing or a window is read from the config, as in any bundle.

    A bundle that `takes_teacher` has an augmentation that can `cut` patches and `vary` them in two steps.
    """

    task: str | None = None
    roles: Roles = {}
    takes_teacher: bool = False

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "Statement":
        try:
            return cls.model_validate(stated if isinstance(stated := metadata.get(KEY), dict) else {})
        except ValidationError as error:
            raise InputError(f"`{KEY}` in metadata.json is damaged. Restore it, or remove it.\n{error}") from None


def role_of(node: Any, roles: Roles) -> Role | None:
    return roles.get(str(node.get("_target_"))) if isinstance(node, dict) else None
