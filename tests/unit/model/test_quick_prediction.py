"""The quick ways of prediction give what MONAI's own steps give."""

from dataclasses import replace

import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.metrics import compute_hausdorff_distance, compute_surface_dice

from bundle_trainer.data.grid import Scan
from bundle_trainer.optimizations.windows import slabs
from bundle_trainer.scores.surfaces import surface_scores
from bundle_trainer.tasks.segmentation import slabs as slab_module
from bundle_trainer.tasks.segmentation import writing
from bundle_trainer.tasks.segmentation.decoding import decode, decode_slabs, probability_maps
from bundle_trainer.tasks.segmentation.packed_maps import CERTAIN, PackedMaps
from bundle_trainer.tasks.values import Loaded

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
STEPS = {
    "orient": lambda rank: mt.Orientationd("image", "RAS"[:rank]),
    "space": lambda rank: mt.Spacingd("image", [1.3, 0.8, 2.1][:rank]),
    "foreground": lambda rank: mt.CropForegroundd("image", "image", margin=1, k_divisible=2, allow_smaller=False),
    "centre": lambda rank: mt.CenterSpatialCropd("image", 7),
    "pad": lambda rank: mt.DivisiblePadd("image", 8),
    "lambda": lambda rank: mt.Lambdad("image", lambda image: 2 * image),
}
ENDINGS = {
    "argmax": lambda invert: [invert, mt.AsDiscreted("pred", argmax=True)],
    "softmax": lambda invert: [mt.Activationsd("pred", softmax=True), invert, mt.AsDiscreted("pred", argmax=True)],
    "regions": lambda invert: [mt.Activationsd("pred", sigmoid=True), invert, mt.AsDiscreted("pred", threshold=0.6)],
    "values": lambda invert: [*ENDINGS["argmax"](invert), mt.MapLabelValued("pred", [1, 2], [70000, 9])],
}
CASES = {
    "axes": st.lists(st.tuples(st.integers(8, 17), st.sampled_from([0.7, -1.0, 1.9, -2.6])), min_size=2, max_size=3),
    "names": st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4, unique=True),
    "ending": st.sampled_from(list(ENDINGS)),
    "turn": st.integers(0, 2),
    "rows": st.integers(1, 9),
}


def loaded_through(steps, affine, shape):
    voxels = torch.zeros(1, *shape)
    voxels[(0, *(slice(1, side - 2) for side in shape))] = 1
    meta = {"spatial_shape": np.array(shape), "original_affine": affine}
    transform = mt.Compose(steps)
    data = transform({"image": MetaTensor(voxels, affine=torch.from_numpy(affine), meta=meta)})
    return Loaded(data, data["image"], data["image"], ["a.nii"], list), transform


def case_of(axes, names, ending, turn):
    rank, (shape, spacing) = len(axes), zip(*axes, strict=True)
    affine = np.eye(4)
    affine[:rank, :rank], affine[:rank, 3] = np.roll(np.diag(spacing), turn, 0), 11.0
    loaded, transform = loaded_through([STEPS[name](rank) for name in names], affine, shape)
    logits = torch.randn(3, *loaded.image.shape[1:], generator=torch.Generator().manual_seed(0))
    steps = ENDINGS[ending](mt.Invertd("pred", transform, "image", nearest_interp=False))
    return replace(loaded, postprocessing=lambda: steps), logits


@pytest.mark.filterwarnings("ignore")
@seeded
@given(**CASES)
def test_slabs_give_the_mask_of_invertd(axes, names, ending, turn, rows):
    loaded, logits = case_of(axes, names, ending, turn)
    plain = decode(logits.clone(), loaded, ending == "regions")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slab_module, "_SLAB_VALUES", 2000)
        quick = decode_slabs(lambda: logits.split(rows, 1), loaded, ending == "regions")
    assert np.array_equal(quick.mask.array, plain.mask.array) and np.array_equal(quick.outputs, plain.outputs)


@pytest.mark.filterwarnings("ignore")
@settings(seeded, max_examples=30)
@given(**CASES)
@example(axes=[(8, 0.7), (9, -1.0)], names=["orient", "space", "foreground"], ending="argmax", turn=0, rows=1)
def test_slabs_give_the_probabilities_of_invertd_exactly_or_packed(axes, names, ending, turn, rows):
    (loaded, logits), overlap = case_of(axes, names, ending, turn), ending == "regions"
    logits[2] -= 30  # A class that is nearly nowhere.
    expected = probability_maps(logits, loaded, overlap, activated=False).array
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slab_module, "_SLAB_VALUES", 2000)
        exact, packed = (
            decode_slabs(lambda: logits.split(rows, 1), loaded, overlap, False, each) for each in ("exact", "packed")
        )
    assert np.allclose(exact.maps.array, expected, atol=1e-5)
    for levels in (np.stack(list(each)) for each in (packed.maps, PackedMaps.of(exact.maps, overlap))):
        assert np.allclose(levels / CERTAIN, exact.maps.array, rtol=0, atol=1.01 / CERTAIN)  # Two half steps.
        assert overlap or (levels.sum(0) == CERTAIN).all()
    assert np.array_equal(packed.mask.array, decode_slabs(lambda: [logits], loaded, overlap).mask.array)


def test_slabs_give_no_probabilities_where_the_postprocessing_activates_in_another_way():
    loaded, _ = case_of([(9, 0.7)] * 3, ["space"], "regions", 0)
    assert decode_slabs(pytest.fail, loaded, overlap=False, maps="exact") is None


@pytest.mark.parametrize(
    ("step", "shear", "nearest"),
    [
        (mt.Spacingd("image", [2, 2, 2]), 0.3, False),
        (mt.Spacingd("image", [2, 2, 2]), 0, True),
        (mt.Spacingd("image", [2, 2, 2], mode="nearest"), 0, False),
        (mt.Flipd("image", 0), 0, False),
        (mt.Lambdad("image", lambda x: x.flip(1), inv_func=lambda x: x.flip(1)), 0, False),
    ],
)
def test_what_the_slabs_do_not_know_is_left_to_monai(step, shear, nearest):
    affine = np.eye(4)
    affine[0, 1] = shear
    loaded, transform = loaded_through([step], affine, (9, 9, 9))
    steps = ENDINGS["argmax"](mt.Invertd("pred", transform, "image", nearest_interp=nearest))
    assert decode_slabs(pytest.fail, replace(loaded, postprocessing=lambda: steps), overlap=False) is None


@seeded
@given(
    axes=st.lists(st.tuples(st.integers(3, 20), st.sampled_from([-1, 4, 7, 12])), min_size=2, max_size=3),
    overlap=st.sampled_from([0, 0.25, 0.5, 0.7]),
    mode=st.sampled_from(["constant", "gaussian"]),
    padding=st.sampled_from(["constant", "replicate"]),
    at_once=st.integers(1, 5),
)
def test_slabs_of_windows_make_up_monais_result(axes, overlap, mode, padding, at_once):
    shape, window = zip(*axes, strict=True)
    image = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    inferer = SlidingWindowInferer(window, at_once, overlap, mode, padding_mode=padding, cval=3.0 * (padding[0] == "c"))

    def network(windows):  # Each output depends on the whole window.
        return windows[:, [0, 1, 0]].cumsum(2) + windows.flatten(1).mean(1).view(-1, *[1] * (windows.ndim - 1))

    pieces = list(slabs(inferer, image, network, torch.device("cpu"), outputs=3))
    assert torch.allclose(torch.cat(pieces, 1), inferer(image[None], network)[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@seeded
@given(
    axes=st.lists(st.tuples(st.integers(1, 14), st.sampled_from([0.7, 1.0, 2.5])), min_size=2, max_size=3),
    share=st.sampled_from([0.02, 0.5, 0.95]),
    tolerance=st.sampled_from([0, 0.7, 1.0, 2.5]),
)
def test_surface_scores_are_monais(axes, share, tolerance):
    shape, spacing = map(list, zip(*axes, strict=True))
    found, true = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)) < share
    found.view(-1)[0] = true.view(-1)[-1] = True
    pair = found[None, None], true[None, None]
    assert surface_scores(found, true, None, spacing, tolerance) == pytest.approx(
        {
            "hd95": float(compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)),
            "surface_dice": float(compute_surface_dice(*pair, [tolerance], True, spacing=spacing)),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 1)])
def test_a_flat_nifti_gets_its_mask_and_its_probabilities_with_the_classes_fourth(shape, tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.zeros(shape), np.diag([2, 3, 4, 1])), image := tmp_path / "a.nii")
    maps = torch.randn(3, 5, 4).softmax(0).numpy()
    mask = Scan(maps.argmax(0)[None], np.diag([2.0, 3, 4, 1]))
    writing.write_mask(mask, str(image), tmp_path / "mask.nii.gz")
    writing._write_maps(replace(mask, array=maps), False, str(image), tmp_path / "maps.nii.gz")
    written, chances = (nibabel.load(tmp_path / f"{name}.nii.gz").get_fdata() for name in ("mask", "maps"))
    assert np.array_equal(written, mask.array.reshape(shape)) and chances.shape == (5, 4, 1, 3)
    assert np.allclose(chances[:, :, 0], np.moveaxis(maps, 0, -1), rtol=0, atol=2e-5)
