import copy

import monai.transforms as mt
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from support import BOTH

from bundle_trainer.optimizations.bare_steps import bare_steps

BY_LABEL = {"keys": BOTH, "label_key": "label", "num_samples": 3}
CHAINS = {
    "the zoo's": [
        mt.RandCropByPosNegLabeld(spatial_size=[5, 6, -1], image_key="image", **BY_LABEL),
        mt.RandFlipd(BOTH, 0.5, [0, -1]),
        mt.RandRotate90d(BOTH, 0.5, spatial_axes=(1, 2)),
        mt.RandShiftIntensityd("image", 0.3, prob=0.5),
    ],
    "overlapping crops, changed in place": [
        mt.RandCropByLabelClassesd(spatial_size=[20, 6, 6], num_classes=3, allow_smaller=True, **BY_LABEL),
        mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        mt.RandCoarseDropoutd("image", 2, 2, prob=0.5),
        mt.RandFlipd(BOTH, 0.5),
    ],
    "others of MONAI's": [
        mt.RandSpatialCropSamplesd(BOTH, [6, 6, 6], 2),
        mt.RandAffined(BOTH, prob=0.5, rotate_range=0.4, mode=["bilinear", "nearest"]),
        mt.RandZoomd(BOTH, 0.5, mode=["trilinear", "nearest"]),
        mt.RandShiftIntensityd("image", 0.3, prob=0.5, channel_wise=True),
        mt.RandGaussianNoised("image", 0.5),
    ],
}


@pytest.mark.parametrize("name", CHAINS)
def test_without_metadata_equal_draws_give_equal_batches(name):
    random, chain = torch.manual_seed(0), mt.Compose(CHAINS[name])
    case = {"image": torch.randn(2, 9, 10, 6, generator=random), "label": torch.randint(3, (1, 9, 10, 6)).float()}
    affine, steps = torch.diag(torch.tensor([2, -0.5, 3, 1])), bare_steps(chain.transforms)
    for seed in range(12):
        stock = {key: MetaTensor(values.clone(), affine) for key, values in case.items()} | {"site": "a"}
        expected = list_data_collate([chain.set_random_state(seed)(stock)])
        chain.set_random_state(seed)
        found = list_data_collate([mt.compose.execute_compose(copy.deepcopy(case) | {"site": "a"}, steps)])
        assert found.keys() == expected.keys() and found["site"] == expected["site"]
        assert all(type(found[key]) is torch.Tensor and torch.equal(found[key], expected[key]) for key in BOTH)


@pytest.mark.parametrize("step", [mt.Spacingd(BOTH, 2), mt.Lambdad("image", abs), mt.OneOf([mt.Identityd(BOTH)])])
def test_a_step_that_may_read_metadata_keeps_it(step):
    assert bare_steps([mt.RandFlipd(BOTH), step]) is None
