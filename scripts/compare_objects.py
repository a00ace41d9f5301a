"""Hold the scores by object against panoptica's, on random masks, and on pairs of numbered masks if any are given.

    pip install --no-deps --target extra panoptica connected-components-3d ruamel.yaml plotly
    PYTHONPATH=extra python scripts/compare_objects.py [PREDICTED_FOLDER TRUE_FOLDER]

panoptica asks for older versions of NumPy and Rich than `constraints.txt` has, so it is no test dependency.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import panoptica
from scipy import ndimage

from bundle_trainer.data.formats.scans import read_mask
from bundle_trainer.scores.objects import LEAST_IOU, Matching, Objects

THEIR_NAMES = {"found_objects": "tp", "false_objects": "fp", "missed_objects": "fn", "object_f1": "rq", "pq": "pq"}


def random_pairs(shape: tuple[int, ...], count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for seed in range(count):
        truth, noise = ndimage.gaussian_filter(
            np.random.default_rng(seed).normal(size=(2, *shape)), 1.5, axes=range(1, 1 + len(shape))
        )
        yield tuple(each > 1.6 * each.std() for each in (truth + seed / count * noise, truth))


def compare(title: str, pairs: Iterator[tuple[np.ndarray, np.ndarray]], numbered: bool) -> bool:
    evaluator = panoptica.Panoptica_Evaluator(
        expected_input=panoptica.InputType.UNMATCHED_INSTANCE if numbered else panoptica.InputType.SEMANTIC,
        instance_approximator=panoptica.ConnectedComponentsInstanceApproximator(panoptica.CCABackend.cc3d),
        instance_matcher=panoptica.NaiveThresholdMatching(panoptica.Metric.IOU, LEAST_IOU),
        instance_metrics=[panoptica.Metric.IOU],
        global_metrics=[],
    )
    differences, objects = [], 0
    for predicted, truth in pairs:
        both = map(Objects.numbered, (predicted, truth)) if numbered else Objects.connected(predicted, truth)
        ours = Matching.of(*both, voxel=1, rank=truth.ndim).scores()
        theirs = evaluator.evaluate(predicted.astype(np.uint16), truth.astype(np.uint16), verbose=False)["ungrouped"]
        differences.append([abs(ours[name] - getattr(theirs, other)) for name, other in THEIR_NAMES.items()])
        objects += ours["true_objects"]
    largest = dict(zip(THEIR_NAMES, np.max(differences, 0).tolist(), strict=True))
    print(f"{title}: {len(differences)} pairs, {objects:,} true objects. Largest differences: {largest}")
    return max(largest.values()) < 1e-9


def read_pairs(predicted: Path, true: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for file in sorted(true.iterdir()):
        yield tuple(read_mask(folder / file.name)[0].array[0] for folder in (predicted, true))


if __name__ == "__main__":
    panoptica.disable_citation_reminder()
    agreed = [
        compare("2D components", random_pairs((96, 80), 50), numbered=False),
        compare("3D components", random_pairs((40, 36, 24), 50), numbered=False),
    ]
    if folders := list(map(Path, sys.argv[1:])):
        agreed.append(compare("Numbered masks", read_pairs(*folders), numbered=True))
    sys.exit(not all(agreed))
