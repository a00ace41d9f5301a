"""Choose the drafts that are most worth correcting: doubtful ones, unlike each other, and of different patients."""

from collections.abc import Mapping

import numpy as np

_MOST = 10


def to_correct(rows: Mapping[str, Mapping[str, str]], patients: Mapping[str, str]) -> list[str]:
    """`rows` are those of `volumes.csv`, by case. Drafts are as unlike as the volumes of their classes are."""
    names = [name for name in sorted(rows) if name in patients and rows[name].get("confidence")]
    if not names:
        return []
    confidence = np.array([float(rows[name]["confidence"]) for name in names])
    doubt = (confidence[:, None] <= confidence).mean(1)
    volumes = np.array(
        [[float(cell or 0) for key, cell in rows[name].items() if key.startswith("volume")] for name in names]
    )
    ranks = np.array([np.searchsorted(np.sort(column), column) for column in volumes.T]).T.reshape(len(names), -1)
    chosen: list[str] = []
    nearest, is_open = np.full(len(names), float(len(names))), np.ones(len(names), bool)
    while is_open.any() and len(chosen) < _MOST:
        best = int(np.argmax(is_open * doubt * (1 + nearest)))
        chosen.append(names[best])
        is_open &= [patients[name] != patients[names[best]] for name in names]
        nearest = np.minimum(nearest, np.linalg.norm(ranks - ranks[best], axis=1))
    return chosen
