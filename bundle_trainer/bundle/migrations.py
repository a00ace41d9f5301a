"""Rewrite what a config names and MONAI has since removed, where the replacement computes the same."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config


@dataclass(frozen=True)
class Migration:
    """For the classes that match `names`: their new name, and each argument's new name or None if it is gone.

    `defaults` are the arguments with which the new class does what the old one did.
    """

    names: str
    successor: str | None = None
    arguments: Mapping[str, str | None] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)


_D = "(?P<d>d|D|Dict|)"
MIGRATIONS = (
    Migration("IgniteMetric", "IgniteMetricHandler"),
    Migration(f"AddChannel{_D}", r"EnsureChannelFirst\g<d>", defaults={"channel_dim": "no_channel"}),
    Migration(f"AsChannelFirst{_D}", r"EnsureChannelFirst\g<d>", defaults={"channel_dim": -1}),
    Migration(f"SplitChannel{_D}", r"SplitDim\g<d>", {"channel_dim": "dim"}, {"dim": 0, "update_meta": False}),
    # It only checked that the size is a multiple of 32, which the network now does for each input.
    Migration("SwinUNETR", arguments={"img_size": None}),
    Migration("UNETR|ViT|ViTAutoEnc", arguments={"pos_embed": "proj_type"}),
    Migration("(Basic)?U[Nn]et|(Var)?AutoEncoder", arguments={"dimensions": "spatial_dims"}),
    # These never set anything. MONAI hands them to the padding, which fails at the first zoom that shrinks.
    Migration(f"(Rand)?ZoomBox{_D}", arguments={"label_keys": None}),
    Migration(f"RandZoom{_D}", arguments={"min": None, "max": None}),
)


def migrate(config: Config) -> list[str]:
    """Edit a config in place, and return a sentence for each change."""
    notes: list[str] = []
    # Inner components first, while their ids still hold.
    for id in reversed([id for id, _ in config.walk() if config.kind(id)]):
        module, _, name = str(config[id]["_target_"]).rpartition(".")
        if module.partition(".")[0] in ("", "monai"):
            for migration in MIGRATIONS:
                if match := re.fullmatch(migration.names, name):
                    notes += _apply(config, id, match, migration)
    return list(dict.fromkeys(reversed(notes)))


def _apply(config: Config, id: str, match: re.Match[str], migration: Migration) -> Iterator[str]:
    node = config[id]
    if migration.successor:
        node["_target_"] = match.expand(migration.successor)
        yield f"MONAI has removed {match[0]}, so {node['_target_']} takes its place."
    for old, new in migration.arguments.items():
        if old in node:
            value = node.pop(old)
            if new:
                node[new] = value
            place = f"{id}#{new}" if new else f"{id}#{old}".replace("#", "_")
            if _redirect(config, f"{id}#{old}", place) and not new:
                config[place] = value
            if not migration.successor:
                yield f"MONAI's {match[0]} does not take {old}, so it is {f'passed as {new}' if new else 'left out'}."
    node.update({name: value for name, value in migration.defaults.items() if name not in node})


def _redirect(config: Config, old: str, new: str) -> bool:
    """Make the references to an id follow it, and tell whether there were any."""
    texts = {id: code.redirected(text, old, new) for id, text in config.walk() if isinstance(text, str)}
    edits = {id: text for id, text in texts.items() if text != config.get(id, text)}
    config.update(edits)
    return bool(edits)
