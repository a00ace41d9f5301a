import pytest
from support import LOAD, nested_config, network, write_bundle

from bundle_trainer import tasks
from bundle_trainer.bundle import Bundle
from bundle_trainer.tasks import Classification, Segmentation, Task
from bundle_trainer.tasks.guess import decide_task

IMAGE_ALONE = [{"_target_": "LoadImaged", "keys": "image"}]
OTHER_MASK = [{"_target_": "LoadImaged", "keys": ["image", "outline"]}]


def task_of(tmp_path, loss, load=LOAD, outputs=2, chosen=None, dataset=None):
    config = nested_config() | {"loss": loss, "network_def": network(out_channels=outputs)}
    config["train"] |= {"load": load, "augment": []}
    config["train"]["dataset"] |= {"data": dataset} if dataset else {}
    del config["validate"]["evaluator"]["key_val_metric"]
    (write_bundle(tmp_path / "b", config) / "configs" / "metadata.json").unlink()
    return decide_task(Bundle.read(tmp_path / "b"), chosen)


@pytest.mark.parametrize(
    ("loss", "load", "outputs", "task"),
    [
        ({"_target_": "torch.nn.NLLLoss"}, LOAD, 2, Segmentation()),
        ({"_target_": "torch.nn.NLLLoss"}, IMAGE_ALONE, 2, Classification()),
        ({"_target_": "torch.nn.BCEWithLogitsLoss"}, LOAD, 1, Segmentation(overlap=True)),
        ({"_target_": "torch.nn.BCEWithLogitsLoss"}, IMAGE_ALONE, 1, Classification(overlap=True)),
        ({"_target_": "torch.nn.BCELoss"}, IMAGE_ALONE, 1, Classification(overlap=True, activated=True)),
        ("$monai.losses.DiceLoss(sigmoid=True)", LOAD, 3, Segmentation(overlap=True)),
        ("$torch.nn.CrossEntropyLoss()", IMAGE_ALONE, 3, Classification()),
        ({"_target_": "torch.nn.MSELoss"}, LOAD, 1, Task()),
        ({"_target_": "torch.nn.L1Loss"}, IMAGE_ALONE, 1, Task()),
        ({"_target_": "DiceLoss"}, OTHER_MASK, 2, Task()),
        ({"_target_": "torch.nn.CrossEntropyLoss"}, OTHER_MASK, 2, Task()),
    ],
)
def test_the_loss_and_what_is_loaded_tell_the_task(tmp_path, loss, load, outputs, task):
    found = task_of(tmp_path, loss, load, outputs)
    assert found == task
    assert tasks.restore(tasks.store(found)) == task


def test_a_bundle_that_loads_arrays_segments_too(tmp_path):
    arrays = {"_target_": "NPZDictItemDataset", "npzfile": "a.npz", "keys": {"images": "image", "segs": "label"}}
    load = [{"_target_": "EnsureTyped", "keys": ["image", "label"]}]
    assert task_of(tmp_path, {"_target_": "DiceLoss"}, load, dataset=arrays) == Segmentation()


@pytest.mark.parametrize(
    ("chosen", "task"),
    [("segmentation", Segmentation()), ("overlapping-segmentation", Segmentation(overlap=True)), ("unknown", Task())],
)
def test_the_user_has_the_last_word(tmp_path, chosen, task):
    assert task_of(tmp_path, {"_target_": "torch.nn.MSELoss"}, chosen=chosen) == task
