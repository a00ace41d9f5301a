import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from object_files import cells
from scipy import ndimage

from bundle_trainer.autoconfig.template.scripts.instances import CORE, CoresAndRimsd, ObjectF1, SeparateObjectsd
from bundle_trainer.scores.objects import Matching, Objects
from bundle_trainer.tasks.instances.objects import noting_dropped
from bundle_trainer.tasks.values import Loaded


def there_and_back(mask, least_voxels=0, sureness=10.0):
    classes = CoresAndRimsd("label", 0.4)({"label": MetaTensor(torch.tensor(mask).float()[None])})["label"]
    logits = sureness * torch.cat([classes == output for output in range(3)])
    found = SeparateObjectsd("pred", 0.6, least_voxels, 0.75)({"pred": logits, "image": classes})["pred"]
    return classes[0].numpy(), found[0].numpy()


def scores(found, mask):
    return Matching.of(Objects.numbered(found), Objects.numbered(mask), 1, mask.ndim).scores()


@pytest.mark.parametrize("shape", [(48, 40), (48, 40, 12)])
def test_objects_that_touch_come_back_apart(shape):
    mask = 700 * cells(2, shape)[1]
    found = there_and_back(mask)[1]
    assert ndimage.label(mask)[1] == 4 and np.unique(found).tolist() == [0, 1, 2, 3, 4, 5]
    assert scores(found, mask)["pq"] > 0.97


def test_a_waist_parts_no_core_and_a_speck_is_an_object_unless_it_is_too_small():
    mask = np.zeros((40, 20), int)
    mask[2:14, 2:14] = mask[14:24, 7:9] = mask[24:36, 2:14] = 1
    mask[38, 18] = 2
    classes, found = there_and_back(mask)
    assert ndimage.label(classes == CORE)[1] == 2 and np.array_equal(found, mask)
    assert np.array_equal(there_and_back(mask, least_voxels=2)[1], mask == 1)
    assert not there_and_back(mask, sureness=0.1)[1].any()


@pytest.mark.parametrize(("least_voxels", "expected"), [(0, []), (5, ["Postprocessing removed 31% of a class."])])
def test_a_mask_that_loses_much_with_its_small_objects_is_flagged(least_voxels, expected):
    classes, flags = MetaTensor(torch.zeros(1, 9, 9)), []
    classes[0, :3, :3] = classes[0, 6:8, 6:8] = CORE
    data = {"pred": 10.0 * torch.cat([classes == output for output in range(3)]), "image": classes}
    loaded = Loaded(data, classes, None, [], lambda: [SeparateObjectsd("pred", 0.6, least_voxels, 0.75)])
    noting_dropped(loaded, flags).postprocessing()[0](data)
    assert flags == expected


@pytest.mark.parametrize("value", [0, 3])
def test_a_mask_of_one_value_comes_back(value):
    assert np.array_equal(there_and_back(np.full((6, 5), value))[1], np.full((6, 5), bool(value)))


def test_validations_f1_is_that_of_bt_evaluate_and_leaves_out_empty_cases():
    truth, metric = cells(2)[1], ObjectF1()
    predictions = [np.roll(truth, shift, 0) for shift in (0, 3, 4)] + [np.maximum(truth, 2) * (truth > 0), 0 * truth]
    for predicted, true in [*((each, truth) for each in predictions), (0 * truth, 0 * truth)]:
        metric(*(torch.tensor(each)[None, None] for each in (predicted, true)))
    assert metric.aggregate() == pytest.approx(np.mean([scores(each, truth)["object_f1"] for each in predictions]))


def test_an_object_is_in_one_piece_although_its_core_is_the_nearest_across_a_gap():
    classes = MetaTensor(torch.zeros(1, 20, 9))
    classes[0, :, :3] = classes[0, :, 4:7] = classes[0, 17:, :7] = 2
    classes[0, 1:3, 1] = classes[0, 14:16, 5] = CORE
    logits = 10.0 * torch.cat([classes == output for output in range(3)])
    found = SeparateObjectsd("pred", 0.6, 0, 0.75)({"pred": logits, "image": classes})["pred"][0].numpy()
    assert [ndimage.label(found == number)[1] for number in (1, 2)] == [1, 1]
    assert np.array_equal(found > 0, classes[0] > 0)
