from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import torch

from bundle_trainer.autoconfig.template.scripts.network import UNet
from bundle_trainer.autoconfig.template.scripts.resnet import ResNet
from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.ensemble import average_folds, undo_ensemble
from bundle_trainer.compat.old_bundles import with_current_names
from bundle_trainer.data.grid import Scan
from bundle_trainer.export.privacy import scrub
from bundle_trainer.export.shipped.fold_ensemble import MeanEnsemble
from bundle_trainer.tasks.classification import Classification
from bundle_trainer.tasks.segmentation import Segmentation
from bundle_trainer.tasks.values import Prediction

MASK = np.zeros((20, 20, 20), np.uint16)
MASK[2:12, 2:12, 2:12], MASK[15:17, 15:17, 15:17] = 1, 300


def comparison(task):
    return task.comparison(replace(task.labels, names=("a", "b", "c"), values=(0, 1, 5)))


def predicted(task, **logits):
    return {name: task.decode(torch.tensor(each), None) for name, each in logits.items()}


def with_voxel(value):
    mask = MASK.copy()
    mask[0, 0, 0] = value
    return mask


@pytest.mark.parametrize(
    ("written", "affine", "agrees"),
    [
        (MASK, np.eye(4), True),
        (with_voxel(1), np.eye(4), True),
        (MASK.astype(np.uint8), np.eye(4), False),
        (MASK * (MASK == 1), np.eye(4), False),
        (np.roll(MASK, 1, 0), np.eye(4), False),
        (MASK[:-1], np.eye(4), False),
        (MASK, np.diag([-1.0, 1, 1, 1]), False),
    ],
    ids=["same", "a tie", "overflow", "small class lost", "shifted", "cropped", "mirrored header"],
)
def test_a_mask_agrees_only_in_every_class_and_on_the_same_grid(tmp_path, written, affine, agrees):
    nib.save(nib.Nifti1Image(written, affine), tmp_path / "case_seg.nii.gz")
    expected = {"case": Prediction(mask=Scan(MASK[None], np.eye(4)))}
    assert (comparison(Segmentation())(expected, tmp_path).difference is None) == agrees


@pytest.mark.parametrize(("rows", "share"), [("x.png,0\ny.png,5", 1), ("x.png,0\ny.png,2", 0.5), ("x.png,0", 0)])
def test_classes_are_compared_case_by_case(tmp_path, rows, share):
    (tmp_path / "predictions.csv").write_text(rows)
    agreement = comparison(Classification())(predicted(Classification(), x=[2, 0, 0], y=[0, 1, 2]), tmp_path)
    assert (agreement.share, agreement.difference is None) == (share, share == 1)


def test_cases_without_any_finding_prove_nothing():
    task = Classification(overlap=True)
    assert not comparison(task).can_fail(predicted(task, x=[-1, -2, -2], y=[-3, -2, -1]))
    assert comparison(task).can_fail(predicted(task, x=[1, -2, -2], y=[-3, -2, -1]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("$np.product(x) + np.float(1)", "$np.prod(x) + float(1)"),
        ("import numpy as npy\nnpy.NaN", "import numpy as npy\nnpy.nan"),
        ("from numpy import array, product", "from numpy import array, prod as product"),
        ("itertools.product(np.float32, np.int64)", "itertools.product(np.float32, np.int64)"),
    ],
)
def test_only_removed_names_are_replaced(old, new):
    assert with_current_names(old) == new


@pytest.mark.parametrize(
    ("id", "path", "place"),
    [
        ("ckpt_path", "/models/model.pt", "models/model.pt"),
        ("ckpt_dir", "/home/me/saved", "models"),
        ("output_dir", "C:\\results", "eval"),
        ("dataset_dir", "/mnt/hospital", "data"),
        ("sample", "/mnt/hospital/patient17.nii.gz", "data/example.nii.gz"),
    ],
)
def test_an_absolute_path_moves_to_its_place_in_the_bundle(tmp_path, id, path, place):
    config = Config({id: path})
    scrub(config, tmp_path)
    assert config[id] == code.path_below("bundle_root", place)


@pytest.mark.parametrize("value", ["$lambda x: x / 255", "$@a/2", "$@bundle_root + '/models'", "val/dice"])
def test_a_slash_alone_makes_no_path(value):
    assert not code.holds_absolute_path(value)


def test_an_ensemble_is_undone_with_what_refers_into_its_network():
    single = {"net": {"_target_": "UNet", "out_channels": 3}, "classes": "$@net#out_channels - 1", "inferer": None}
    average_folds(config := Config(single), "net", 2)
    assert config.value("classes") == 2 and config["net#files"] == ["models/fold_0.pt", "models/fold_1.pt"]
    undo_ensemble(config)
    assert config.content == single
    averaging = "$lambda images, network: sum(@fold_inferer(images, each) for each in @fold_weights)"
    earlier = Config(single | {"inferer": averaging} | dict.fromkeys(["fold_inferer", "fold_files", "fold_weights"]))
    undo_ensemble(earlier)
    assert earlier.content == single


def test_each_of_a_networks_outputs_is_averaged():
    class Heads(torch.nn.Linear):
        def forward(self, x):
            return {"mask": super().forward(x), "deep": (x, self.bias)}

    networks, x = [Heads(2, 2), Heads(2, 2)], torch.ones(2)
    mean = MeanEnsemble(networks)(x)
    torch.testing.assert_close(mean["mask"], (networks[0](x)["mask"] + networks[1](x)["mask"]) / 2)
    torch.testing.assert_close(mean["deep"][1], (networks[0].bias + networks[1].bias) / 2)


def test_torchscript_compiles_the_planned_networks():
    levels = {"widths": [4, 4], "kernels": [[3] * 3] * 2, "strides": [[1] * 3, [2, 2, 1]]}
    layout = {"spatial_dims": 2, "block": "basic", "layers": [1] * 4, "block_inplanes": [4] * 4}
    for network, shape in (
        (UNet(3, 1, 2, norm="instance", **levels), (9, 8, 5)),
        (ResNet(1, 2, True, **layout), (33, 32)),
    ):
        image = torch.randn(2, 1, *shape)
        torch.testing.assert_close(torch.jit.script(network.eval())(image), network(image))
