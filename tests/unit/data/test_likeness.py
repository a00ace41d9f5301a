from dataclasses import replace

import numpy as np
import pytest

from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.check import profile
from bundle_trainer.data.checks.facts import image_facts
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import Scan

RANDOM = np.random.default_rng(0)
SHAPE = (24, 24, 24)
CT = RANDOM.uniform(-1000, 1200, SHAPE).round()
PET = RANDOM.gamma(2, 0.5, SHAPE)
MR = RANDOM.uniform(0, 110, SHAPE).astype(np.uint8)
ORGANS = np.kron(RANDOM.integers(0, 100, (3, 3, 3)), np.ones((8, 8, 8)))
SPECK = np.pad(np.ones((1, 1, 2)), 30)


def facts(*channels, spacing=(1, 1, 3)):
    return image_facts(Scan(np.stack(channels), np.diag([*spacing, 1])), ["a.nii"])


def warned(training, new, *, stored=True, names=(), **expected):
    """`stored` is False for a profile of format 1, which has only each image's extremes."""
    known = profile(Split(), dict(enumerate(training)), {}, {}) if training else None
    known = known if stored else replace(known, each_channel=())
    familiar = TrainingDistribution(
        Channels(new[0].channels, (names,) if names else ()), known, Expectations(**expected)
    )
    return [finding.message for image in new for finding in familiar.compare(Case("new", {}), image)]


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("scales", [True, False])
def test_a_ct_model_warns_of_all_that_is_not_in_hounsfield_units(stored, scales):
    others = [PET, MR * 10.0, CT + 1024, np.clip(CT / 200, 0, 1), (CT - CT.mean()) / CT.std()]
    said = warned([facts(CT)], [*map(facts, others)], stored=stored, scales_each_image=scales)
    assert len(said) == len(others)
    assert all("typically from -" in message or "Give a CT in Hounsfield" in message for message in said)
    assert not warned([facts(CT)], [facts(np.clip(CT, -150, 300))], stored=stored, scales_each_image=scales)


def test_the_scale_of_mri_matters_only_to_a_model_that_does_not_scale_each_image():
    assert warned([facts(MR)], [facts(MR * 1e4)])
    assert not warned([facts(MR)], [facts(MR * 1e4)], scales_each_image=True)
    assert warned([facts(MR)], [facts(CT)], scales_each_image=True)


def test_channels_swapped_within_one_file_show_in_their_intensities():
    assert "of channel ct run from" in warned([facts(CT, PET)], [facts(PET, CT)], names=("ct", "pet"))[0]


@pytest.mark.parametrize("mask", [ORGANS, SPECK, (MR > 50) * 255])
def test_a_mask_is_noticed_unless_the_model_was_trained_on_masks(mask):
    for training in ([], [facts(MR)]):
        assert "looks like a mask" in warned(training, [facts(mask)])[0]
    assert not warned([facts(mask)], [facts(mask)])


def test_an_image_of_few_values_or_much_background_is_no_mask():
    assert not warned([], [facts(MR // 4), facts(np.pad(MR, 30)), facts(np.pad(MR, 8, constant_values=25))])


def test_spacing_may_differ_more_where_the_model_resamples():
    thin, thick, turned = (facts(CT, spacing=spacing) for spacing in [(1, 1, 1), (4, 4, 3), (3, 1, 1)])
    said = warned([facts(CT)], [thin, thick, turned])
    assert len(said) == 2
    assert "are 1×1×1 mm, but the training images' were 1×1×3 mm" in said[0]
    resampled = warned([facts(CT)], [thin, thick, turned], spacing=(1.5, 1.5, 2))
    assert [message[:10] for message in resampled] == ["Its field ", "Its voxels"]


def test_without_a_profile_the_bundles_window_and_spacing_count():
    said = warned([], [facts(CT), facts(PET), facts(CT, spacing=(9, 9, 9))], window=(-57, 164), spacing=(1.5, 1.5, 2))
    assert len(said) == 2
    assert "scales those from -57 to 164" in said[0]
    assert "resamples to 1.5×1.5×2 mm" in said[1]


@pytest.mark.parametrize("outside", [None, 0, -2000])
def test_a_ct_with_1024_added_is_refused_with_or_without_a_profile(outside):
    ct = np.pad(RANDOM.normal(40, 60, (16, 16, 24)), [(4, 4), (4, 4), (0, 0)], constant_values=-1000)
    shifted = ct + 1024
    shifted[:2] = shifted[:2] if outside is None else outside
    for training in ([facts(ct)], []):
        assert "if 1,024 was added" in warned(training, [facts(shifted)], window=(-57, 164))[0]
        assert not warned(training, [facts(ct)], window=(-57, 164))


def test_real_scans_raise_no_alarm_and_real_masks_do(real_data):
    def read(pattern):
        return [image_facts(read_image(file), [str(file)]) for file in sorted(real_data.glob(pattern))]

    assert not warned(read("hippocampus/imagesTr/*"), read("hippocampus/imagesTs/*"))
    scans, masks = read("sarcoma_ct/*/CT_image*"), read("sarcoma_ct/*/CT_mask*")
    assert not warned(scans[:3], scans[3:])
    assert sum("looks like a mask" in message for message in warned(scans, masks)) == len(masks) == 6
