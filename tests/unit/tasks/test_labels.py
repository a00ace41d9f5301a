import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.rewriting.classes import regions_of
from bundle_trainer.tasks.segmentation.trust import ExpectedDice

MASK = np.array([[[0, 4, 4], [9, 2, 0]]])


def applied(step, key, voxels):
    return np.asarray(ConfigParser({"step": step}).get_parsed_content("step")({key: torch.tensor(voxels).float()})[key])


@pytest.mark.parametrize(
    "labels",
    [
        LabelSchema("masks", ("background", "a", "b", "c"), (0, 2, 4, 9)),
        LabelSchema("masks", ("a", "b", "c"), (9, 2, 4), overlap=True),
        regions_of("whole=2+4+9,core=4+9,rim=9"),
    ],
)
def test_a_config_encodes_as_the_schema_does_and_decodes_to_the_labels_again(labels):
    outputs = labels.encode(MASK)
    assert np.array_equal(applied(labels.encoder, "label", MASK), outputs)
    assert np.array_equal(applied(labels.decoder, "pred", outputs), MASK)


def test_the_ignored_label_is_that_after_the_map():
    mask = MASK.copy()
    ignored = LabelSchema("masks", label_map=LabelMap({9: 4, 4: 1}), ignored=4).as_read(mask)
    assert np.array_equal(ignored, MASK == 9) and mask.tolist() == [[[0, 1, 1], [0, 2, 0]]]


def test_confidence_is_the_dice_that_the_probabilities_expect_however_they_are_cut():
    chances = torch.tensor([0.9, 0.8, 0.3, 0.0])
    whole, in_slabs, empty = (ExpectedDice(overlap=False, activated=True) for _ in range(3))
    whole.add(outputs := torch.stack([1 - chances, chances]))
    for slab in outputs.split(1, 1):
        in_slabs.add(slab)
    empty.add(outputs[:, 2:])
    assert [whole.confidence, in_slabs.confidence, empty.confidence] == pytest.approx([0.85, 0.85, 0.7])
