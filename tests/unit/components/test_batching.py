from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import from_engine
from monai.transforms import LoadImaged
from slice_files import write_slices

from bundle_trainer.components.patients import PatientDice
from bundle_trainer.components.sampling import PatientSampler
from bundle_trainer.components.slices import slice_dataset
from bundle_trainer.components.sources import MixedLoader
from bundle_trainer.errors import InputError


def test_a_batch_is_one_patient_with_the_slices_in_order():
    cases = [{"image": f"data/{patient}_{number}.png"} for number in (10, 2, 1) for patient in "abcde"]
    torch.manual_seed(0)
    sampler = PatientSampler(Dataset(cases), "(.*)_", shuffle=True)
    epochs = [[[Path(cases[index]["image"]).stem for index in batch] for batch in sampler] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == [[f"{patient}_{number}" for number in (1, 2, 10)] for patient in "abcde"]
    with pytest.raises(InputError, match="has no patient"):
        PatientSampler(Dataset(cases))


@pytest.mark.parametrize("decollate", [True, False])
def test_patient_dice_pools_slices_whatever_the_batches(tmp_path, decollate):
    load = LoadImaged(["image", "label"], ensure_channel_first=True)
    dataset = slice_dataset(write_slices(tmp_path, patients=2, value=1), transform=load, cache_rate=1)
    metric = PatientDice("(.*)_", output_transform=from_engine(["pred", "label"]))
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(dataset, batch_size=4, shuffle=True),
        torch.nn.Identity(),
        inferer=lambda image, _: image > 110,
        key_val_metric={"dice": metric},
        decollate=decollate,
    )
    evaluator.run()
    found, true = (torch.stack([item[key].as_tensor() for item in dataset]).view(2, -1) for key in ("image", "label"))
    expected = 2 * ((found > 110) * true).sum(1) / ((found > 110).sum(1) + true.sum(1))
    assert [metric.patients[name][0] for name in ("p0", "p1")] == pytest.approx(expected.tolist())
    assert evaluator.state.metrics["dice"] == pytest.approx(float(expected.mean()))


def test_sources_take_turns_with_their_own_batches():
    weak = DataLoader(Dataset([{"n": n, "extra": 0} for n in range(10, 16)]), batch_size=3)
    loader = MixedLoader(Dataset([{"n": n} for n in range(8)]), {"weak": weak}, batch_size=2, shuffle=True)
    batches = list(loader)
    assert len(loader) == 6
    assert [batch["source"] for batch in batches] == ["main", "weak", "main", "main", "weak", "main"]
    assert [batch["n"].tolist() for batch in batches if "extra" in batch] == [[10, 11, 12], [13, 14, 15]]
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == [*range(8), *range(10, 16)]
    with pytest.raises(InputError, match="source weak has no batch"):
        MixedLoader(weak.dataset, {"weak": DataLoader(Dataset([]))})


def test_a_config_may_name_the_sampler_by_its_earlier_module():
    cases = [{"image": f"{patient}_{number}.png"} for patient in "ab" for number in (1, 2)]
    config = {"_target_": "bundle_trainer.components.patients.PatientSampler", "dataset": cases, "group_by": "(.*)_"}
    assert list(ConfigParser({"sampler": config}).get_parsed_content("sampler")) == [[0, 1], [2, 3]]
