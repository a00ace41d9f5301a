import monai.transforms as mt
import numpy as np
import pytest
import torch

from bundle_trainer.training.worker.loader import reseeder


class OwnGenerator(mt.RandomizableTransform):
    def set_random_state(self, seed=None, state=None):
        self.generator = np.random.default_rng(seed)
        return super().set_random_state(seed, state)

    def __call__(self, case):
        return case | {"image": case["image"] + self.generator.random()}


NOISE = mt.RandGaussianNoised("image", prob=0.7)
PIPELINES = {
    "plain": ([mt.RandSpatialCropd("image", 6), mt.RandFlipd("image", 0.5), NOISE], True),
    "nested": (
        [mt.OneOf([mt.RandRotate90d("image", 1), mt.Compose([NOISE])]), mt.RandShiftIntensityd("image", 1, 1)],
        True,
    ),
    "warping": ([mt.RandAffined("image", prob=1, rotate_range=1), mt.Rand2DElasticd("image", 4, (1, 2), prob=1)], None),
    "the bundle's own": ([OwnGenerator(), NOISE], False),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_reseeding_in_place_draws_what_monai_would(name):
    transforms, is_quick = PIPELINES[name]
    compose, case = mt.Compose(transforms), {"image": torch.arange(64.0).view(1, 8, 8)}
    reseed = reseeder(compose)
    for seed in (0, 5, 2**32 - 1):
        expected, generator = compose.set_random_state(seed)(case), compose.R
        reseed(seed)
        assert torch.equal(compose(case)["image"], expected["image"])
        assert is_quick in (None, compose.R is generator)
