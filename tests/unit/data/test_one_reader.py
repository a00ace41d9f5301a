"""Every kind of file gives every command and the export one answer, which is also SimpleITK's."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from dicom_files import LPS
from file_kinds import KINDS, read_with_itk, write_case
from monai.bundle import ConfigParser
from monai.transforms import Compose, LoadImaged
from support import nested_config, write_bundle

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_image, read_mask
from bundle_trainer.data.grid import in_plane, mismatch, unsheared
from bundle_trainer.export.inputs import layout_of, misread_files, place_case
from bundle_trainer.model.making import model_of_bundle
from bundle_trainer.model.pipeline import Pipeline
from bundle_trainer.settings import Settings

SEED = int(os.environ.get("BT_TEST_SEED", "0"))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return functools.cache(lambda name: write_case(name, root / f"kind{list(KINDS).index(name)}", SEED))


def threshold_bundle(rank, channels=1):
    """Return a bundle, and weights with which it finds the brighter half of an image's range."""
    config = nested_config()
    config["network_def"] = {"_target_": "Convolution", "spatial_dims": rank, "in_channels": channels}
    config["network_def"] |= {"out_channels": 2, "kernel_size": 1, "conv_only": True}
    config["train"]["load"] = [*config["train"]["load"], {"_target_": "ScaleIntensityd", "keys": "image"}]
    config["train"]["augment"] = []
    config["validate"]["evaluator"]["inferer"] = {"_target_": "SimpleInferer"}
    weight = torch.tensor([0.0, 1]).reshape(2, *[1] * (rank + 1)).repeat(1, channels, *[1] * rank)
    torch.save({"conv.weight": weight, "conv.bias": torch.tensor([0.5, 0])}, "weights.pt")
    return write_bundle(Path("bundle"), config), Path("weights.pt")


def listed(truths):
    fields = [{"image": str(truth.files[0]), "label": str(truth.files[1])} for truth in truths]
    Path("cases.json").write_text(json.dumps(fields))
    return Path("cases.json")


def itk_affine(image):
    steps = np.reshape(image.GetDirection(), (image.GetDimension(),) * 2) * image.GetSpacing()
    return LPS @ np.vstack([np.column_stack([steps[:3, :3], image.GetOrigin()[:3]]), [0, 0, 0, 1]])


def assert_placed(affine, wanted, rank):
    """The thickness of a single slice is nobody's concern."""
    columns = [*range(rank), 3]
    np.testing.assert_allclose(np.asarray(affine)[:, columns], wanted[:, columns], atol=2e-3)


@pytest.mark.parametrize("name", KINDS)
def test_the_reader_gives_the_truth_and_so_does_simpleitk(cases, name):
    truth = cases(name)
    rank = truth.mask.ndim
    image = read_image(truth.files[0])
    mask, notes = read_mask(truth.files[1], image)
    np.testing.assert_array_equal(image.with_rank(rank).array, truth.image)
    np.testing.assert_array_equal(mask.with_rank(rank).array[0], truth.mask)
    assert (mismatch(mask, image), notes) == (None, [])
    if truth.affine is None:
        assert image.affine is None
    else:
        assert_placed(image.affine, truth.affine, rank)
    if truth.itk:
        theirs = read_with_itk(truth.files[0])
        np.testing.assert_array_equal(sitk.GetArrayFromImage(theirs).T.squeeze(), truth.image.squeeze())
        if truth.affine is not None:
            assert_placed(itk_affine(theirs), truth.affine, rank)


@pytest.mark.parametrize("name", KINDS)
def test_the_check_training_prediction_and_an_export_see_the_truth(cases, name):
    truth = cases(name)
    rank = truth.mask.ndim
    bundle, weights = threshold_bundle(rank, len(truth.image))
    plan = api.plan(bundle, data=listed([truth]), val_split=0)
    profile, fields = plan.split.profile, dict(plan.split.train[0].fields)
    assert profile.shape.median == truth.mask.shape
    assert [share.voxels for share in profile.classes] == np.bincount(truth.mask.ravel()).tolist()
    if truth.affine is not None:
        np.testing.assert_allclose(profile.spacing.median, np.linalg.norm(truth.affine[:3, :rank], axis=0), atol=1e-3)

    trained = Compose(ConfigParser(plan.config).get_parsed_content("train#load")[:2])(fields)
    pipeline = Pipeline(model_of_bundle(bundle, Settings(weights=str(weights))), torch.device("cpu"))
    predicted = Compose(pipeline.steps(fields)[:2])({"image": fields["image"]})
    affine = np.eye(4) if truth.affine is None else in_plane(truth.affine) if rank == 2 else truth.affine
    seen = ((trained["image"], truth.image), (predicted["image"], truth.image), (trained["label"], truth.mask[None]))
    for tensor, array in seen:
        np.testing.assert_array_equal(tensor.numpy(), array.astype(np.float32))
        assert_placed(tensor.affine, affine, rank)

    # An export gets the file itself unless it says that it cannot, and else the form that its card names.
    layout = layout_of(plan.model, plan.split)
    is_converted = place_case(plan.model, fields, layout, Path(), "case")
    assert is_converted == bool(misread_files(plan.model, [fields]))
    stock = ConfigParser(plan.model.inference.config).get_parsed_content(plan.model.inference.parts.preprocessing)
    assert type(stock.flatten().transforms[0]) is LoadImaged
    exported = stock.flatten()({"image": layout.names("case")["image"]}, end=2)["image"]
    np.testing.assert_array_equal(exported.numpy(), truth.image.astype(np.float32))
    assert_placed(exported.affine, affine, rank)


@pytest.mark.parametrize("rank", [2, 3])
def test_scores_are_perfect_and_written_masks_lie_on_their_images(cases, rank):
    chosen = {
        name: truth
        for name, truth in zip(KINDS, map(cases, KINDS), strict=True)
        if truth.image.shape[:-rank] == (1,) and truth.grey[truth.mask > 0].mean() > truth.grey.mean()
    }
    bundle, weights = threshold_bundle(rank)
    data = listed(chosen.values())
    scores = api.evaluate(bundle, data=data, weights=weights, out="scores").scores["cases"]
    predictions = api.predict(bundle, data, weights=weights, out="masks")
    assert not predictions.failed and len(scores) == len(predictions.files) == len(chosen) > 25
    for name, truth in chosen.items():
        (row,) = [row for row in scores if f"{truth.folder.name}/" in row["case"]]
        (file,) = [file for file in predictions.files if truth.folder.name in file.parts]
        assert row["dice"] == {"box": 1}, name
        image = read_image(truth.files[0])
        mask, _ = read_mask(file, image)
        assert mismatch(mask, image) is None, name
        np.testing.assert_array_equal(mask.with_rank(rank).array[0], truth.mask, name)
        if rank == 3:
            millilitres = truth.mask.sum() * abs(np.linalg.det(truth.affine)) / 1000
            assert row["true_volume"]["box"] == pytest.approx(millilitres, rel=1e-3), name
        if "tilted" in name:
            assert_placed(itk_affine(sitk.ReadImage(file)), unsheared(truth.affine), rank)
        if truth.affine is not None and (truth.itk or "by itk" in name):
            assert_placed(itk_affine(sitk.ReadImage(file)), itk_affine(read_with_itk(truth.files[0])), rank)
