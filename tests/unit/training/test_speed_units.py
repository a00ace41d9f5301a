import copy
from types import SimpleNamespace
from unittest import mock

import monai.transforms as mt
import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.engines import SupervisedTrainer
from monai.handlers import LrScheduleHandler, StatsHandler, from_engine
from monai.networks.nets import UNet

from bundle_trainer.optimizations import layers, transforms
from bundle_trainer.settings import Settings
from bundle_trainer.training.speed import cuda, loading, steps
from bundle_trainer.training.worker.batches import sent_ahead

SPACINGS = st.sampled_from([0.5, 0.79, 1.0, 1.5, 2.0, 3.0, 5.0])


# An axis may shrink to one voxel, where torch notes an old change.
@pytest.mark.filterwarnings("ignore:Since version 1.3.0, affine_grid behavior has changed:UserWarning")
@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(
    st.lists(st.tuples(st.integers(2, 24), SPACINGS, SPACINGS, st.sampled_from([1, -1])), min_size=2, max_size=3),
    st.sampled_from([0, 0, 0.3]),
    st.booleans(),
    st.booleans(),
)
def test_resampling_by_axis_gives_stock_labels_exactly_and_stock_images_up_to_rounding(axes, tilt, corners, diagonal):
    shape, before, after, signs = zip(*axes, strict=True)
    affine = np.eye(len(axes) + 1)
    affine[:-1, :-1], affine[:-1, -1] = np.diag(np.multiply(before, signs)), -17.3
    affine[:2] = np.array([[np.cos(tilt), -np.sin(tilt)], [np.sin(tilt), np.cos(tilt)]]) @ affine[:2]
    voxels = torch.arange(2.0 * np.prod(shape)).reshape(2, *shape)
    case = {"image": MetaTensor(voxels.sin(), affine=affine), "label": MetaTensor(voxels, affine=affine)}
    stock = mt.Spacingd(["image", "label"], after, diagonal, ["bilinear", "nearest"], align_corners=corners)
    ours = copy.deepcopy(stock)
    assert transforms.resample_by_axis([ours])
    with mock.patch.object(transforms, "_SLAB_BYTES", 2**12):
        expected, found = stock(case), ours(case)
    assert torch.equal(found["label"], expected["label"]) and torch.equal(
        found["image"].affine, expected["image"].affine
    )
    torch.testing.assert_close(found["image"].as_tensor(), expected["image"].as_tensor(), atol=1e-6, rtol=0)
    assert torch.equal(ours.inverse(found)["label"], stock.inverse(expected)["label"])


def test_resampling_by_axis_builds_no_full_grid(monkeypatch):
    spacing = mt.Spacing([1.3, 1.3, 1.3])
    transforms.resample_by_axis([spacing])
    monkeypatch.setattr(torch, "grid_sampler", None)
    assert spacing(MetaTensor(torch.rand(1, 9, 9, 9))).shape == (1, 7, 7, 7)


def test_the_winning_class_is_the_stock_one_also_in_ties(monkeypatch):
    scores = MetaTensor(torch.randint(3, (4, 6, 7, 8), generator=torch.manual_seed(0)).float(), meta={"name": "x"})
    stock = mt.AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=4)
    ours = copy.deepcopy(stock)
    assert transforms.argmax_by_max([ours])
    expected = stock(case := {"pred": scores, "label": scores[:1]})
    with monkeypatch.context() as patched:
        patched.delattr(mt.AsDiscrete, "__call__")
        found = ours(case)
    assert all(torch.equal(found[key], expected[key]) and found[key].meta["name"] == "x" for key in expected)
    for wrong in (scores[:1] - 1, scores[:1] + 2):
        with pytest.raises(RuntimeError, match="out of bounds"):
            ours({"pred": scores, "label": wrong})


def test_quick_gzip_reads_the_same_voxels_and_is_undone(tmp_path):
    voxels, before = np.arange(24.0).reshape(2, 3, 4), nib.openers.ImageOpener.compress_ext_map[".gz"]
    with transforms.quick_gzip():
        nib.save(nib.Nifti1Image(voxels, np.eye(4)), tmp_path / "a.nii.gz")
        assert np.array_equal(nib.load(tmp_path / "a.nii.gz").get_fdata(), voxels)
    assert nib.openers.ImageOpener.compress_ext_map[".gz"] == before


@pytest.mark.parametrize(("batch", "bias", "act"), [(4, True, "prelu"), (3, False, ("relu", {"inplace": True}))])
def test_rerouted_layers_give_stock_outputs_and_gradients(monkeypatch, batch, bias, act):
    monkeypatch.setattr(layers, "_PART_BYTES", 2**19)
    torch.manual_seed(0)
    stock = UNet(3, 1, 2, (12, 8), (2,), num_res_units=2, norm=None, act=act, bias=bias)
    ours = copy.deepcopy(stock)
    assert layers.reroute_layers(ours) and ours.state_dict().keys() == stock.state_dict().keys()
    assert {layers.Conv3d, layers.ConvTranspose3d} <= {type(layer) for layer in ours.modules()}
    image = MetaTensor(torch.randn(batch, 1, 32, 36, 34), meta={"name": "x"})
    image.is_batch = True
    outputs = [network(image) for network in (stock, ours)]
    assert outputs[1].meta["name"] == "x" and outputs[1].is_batch
    torch.testing.assert_close(*(each.as_tensor() for each in outputs))
    for output in outputs:
        output.sin().mean().backward()
    for expected, found in zip(stock.parameters(), ours.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=2e-6, rtol=1e-3)


def test_rerouted_layers_allow_a_gradient_penalty():
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 3, padding=1), torch.nn.PReLU())
    ours, image = copy.deepcopy(stock), torch.randn(2, 1, 40, 40, 42, requires_grad=True)
    layers.reroute_layers(ours)
    for network in (stock, ours):
        torch.autograd.grad(network(image).square().sum(), image, create_graph=True)[0].square().mean().backward()
    for expected, found in zip(stock.parameters(), ours.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-5, rtol=1e-3)


def test_unrecognised_layers_are_left_alone():
    class Own(torch.nn.Conv3d):
        pass

    others = [Own(2, 2, 3, padding=1), torch.nn.Conv3d(2, 2, 3, padding=1, padding_mode="reflect"), torch.nn.PReLU(2)]
    assert layers.reroute_layers(torch.nn.Sequential(*others)) == 0


@pytest.mark.parametrize(
    ("own", "device", "cores", "fitted"),
    [(4, "cpu", 2, 0), (4, "cpu", 64, 4), (2, "cuda", 16, 8), (12, "cuda", 4, 3), (0, "cuda", 16, 0)],
)
def test_workers_are_fitted_to_the_cores(own, device, cores, fitted):
    assert loading.fitted_workers(own, device, cores) == fitted


def test_batches_sent_ahead_keep_their_order_and_content():
    batches = [(n, {"image": torch.full((1,), n), "note": "x"}) for n in range(3)]
    assert list(sent_ahead(batches, torch.device("cpu"))) == batches


def trainer(**options):
    torch.manual_seed(0)
    network = torch.nn.Linear(2, 1)
    batches = [{"image": MetaTensor(torch.rand(2, 2)), "label": MetaTensor(torch.rand(2, 1))} for _ in range(20)]
    handlers = [StatsHandler(output_transform=from_engine(["loss"], first=True))]
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    return SupervisedTrainer(
        "cpu", 1, batches, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers, **options
    )


def trained(engine):
    engine.run()
    return next(engine.network.parameters()).detach()


def test_without_reading_each_loss_training_is_the_same(monkeypatch):
    expected, ours, logged = trained(trainer()), trainer(), []
    assert cuda.stop_reading_each_loss(ours)
    monkeypatch.setattr(
        StatsHandler, "_default_iteration_print", lambda _, engine: logged.append(engine.state.iteration)
    )
    assert torch.equal(trained(ours), expected)
    assert logged == [cuda.LAG] and isinstance(ours.state.output["loss"], torch.Tensor)
    assert not cuda.stop_reading_each_loss(trainer(postprocessing=mt.Lambdad("pred", abs)))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau((reading := trainer()).optimizer)
    LrScheduleHandler(plateau, step_transform=lambda engine: engine.state.output[0]["loss"]).attach(reading)
    assert not cuda.stop_reading_each_loss(reading)


def test_a_fused_optimizer_trains_the_same_up_to_rounding():
    ours = trainer()
    assert steps.fuse_optimizers(vars(ours).values()) and ours.optimizer.param_groups[0]["fused"]
    torch.testing.assert_close(trained(ours), trained(trainer()))


@pytest.mark.parametrize(("seconds", "compiled"), [(1, False), (10**5, True)])
def test_only_a_long_run_is_compiled(seconds, compiled):
    ours = trainer()
    ranks, stock = SimpleNamespace(of_first=lambda value: value), ours.inferer
    training = SimpleNamespace(trainer=ours, seconds={"compute": seconds}, steps=20, ranks=ranks)
    cuda.CompileWhenLong(backend="eager").on_epoch_end(training)
    assert (ours.inferer is not stock) == compiled
    torch.testing.assert_close(trained(ours), trained(trainer()))


def test_max_leaves_the_users_choices_standing():
    chosen = cuda.with_gpu_defaults(Settings(), bfloat16=True)
    assert (chosen.amp_dtype, chosen.channels_last) == ("bfloat16", True)
    refused = cuda.with_gpu_defaults(Settings(amp=False, channels_last=False), bfloat16=True)
    assert (refused.amp, refused.amp_dtype, refused.channels_last) == (False, None, False)


@pytest.mark.parametrize(
    ("layer", "shape", "routes"),
    [
        (torch.nn.Conv3d(64, 40, 3, padding=1), (1, 64, 7, 8, 32), ("_Convolution", "Convolution")),
        (torch.nn.Conv3d(2, 4, 3, padding=1), (4, 2, 20, 20, 22), ("_Convolution", "Convolution")),
        (torch.nn.Conv3d(64, 40, 3, padding=1), (4, 64, 7, 8, 8), ("Convolution", "Convolution")),
        (torch.nn.PReLU(), (2, 16, 14, 16, 18), ("_OneSlope", "_OneSlope")),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_route_gives_the_stock_values_and_gradients_in_either_layout(layer, shape, routes, channels_last):
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    x = torch.randn(shape, generator=torch.manual_seed(0)).to(memory_format=layout).requires_grad_()
    ours = copy.deepcopy(layer)
    assert layers.reroute_layers(ours) and ours(x).stride() == layer(x).stride()
    assert ours(x).grad_fn.name().partition("Backward")[0] == routes[channels_last]
    torch.testing.assert_close(ours(x), layer(x), rtol=1e-4, atol=1e-5)
    found, expected = (torch.autograd.grad(each(x).sin().mean(), [x, *each.parameters()]) for each in (ours, layer))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int16, np.float64])
def test_voxels_that_are_reordered_in_blocks_are_the_stock_ones(tmp_path, dtype):
    voxels = np.random.default_rng(0).integers(-999, 999, (130, 140, 120)).astype(dtype)
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), tmp_path / "a.nii")
    load = mt.LoadImaged("image")
    assert transforms.read_in_order([load])
    assert np.array_equal(load({"image": tmp_path / "a.nii"})["image"], voxels)


def test_updating_together_changes_no_bit():
    ours = trainer()
    assert steps.update_together(vars(ours).values()) and ours.optimizer.param_groups[0]["foreach"]
    torch.testing.assert_close(trained(ours), trained(trainer()), rtol=0, atol=0)
