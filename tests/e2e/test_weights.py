import pytest
import torch
from monai.networks.nets import UNet
from support import network, snapshot, weights

from bundle_trainer import api
from bundle_trainer.errors import InputError

FROZEN = {"max_iterations": 1, "lr": 1e-30}
KERNEL = "model.0.conv.unit0.conv.weight"


def save(path, wrap=lambda state: state, **changes):
    state = UNet(**{key: value for key, value in network(**changes).items() if key != "_target_"}).state_dict()
    path.parent.mkdir(exist_ok=True)
    torch.save(wrap(state), path)
    return state


@pytest.mark.parametrize("layout", ["nested", "flat"])
def test_the_bundles_weights_load_with_or_without_a_loader_and_are_not_overwritten(request, layout, scans, heard):
    bundle = request.getfixturevalue(layout)
    state = save(bundle / "models" / "model.pt", lambda state: {"net": {f"module.{k}": v for k, v in state.items()}})
    before = snapshot(bundle)
    run = api.train(bundle, data=scans, on_event=heard, **FROZEN)
    assert weights(run.model)[KERNEL] == state[KERNEL].tolist()
    assert f"loaded {len(state)} of {len(state)} tensors" in heard.text
    assert (run.record.weights.source, run.record.weights.loaded) == (bundle / "models" / "model.pt", len(state))
    assert snapshot(bundle) == before


def test_the_users_choice_wins_over_the_bundles_loader(flat, scans, tmp_path):
    own, given = save(flat / "models" / "model.pt"), save(tmp_path / "given.pt")
    assert weights(api.train(flat, data=scans, weights="given.pt", **FROZEN).model)[KERNEL] == given[KERNEL].tolist()
    scratch = api.train(flat, data=scans, pretrained=False, **FROZEN)
    assert weights(scratch.model)[KERNEL] != own[KERNEL].tolist()
    assert (scratch.record.weights.source, scratch.record.weights.loaded) == (None, 0)


def test_a_loader_that_names_another_file_is_followed(flat, scans, tmp_path):
    state = save(tmp_path / "other.pt")
    run = api.train(flat, data=scans, set={"start": tmp_path / "other.pt"}, **FROZEN)
    assert weights(run.model)[KERNEL] == state[KERNEL].tolist()


def test_another_head_is_skipped_by_name(nested, scans, tmp_path, heard):
    save(tmp_path / "three.pt", out_channels=3)
    loaded = api.train(nested, data=scans, weights="three.pt", on_event=heard, **FROZEN).record.weights
    assert 0 < loaded.loaded < loaded.total
    assert "skipped model.2.0.conv.weight: [12, 3, 3, 3, 3] in the file, [12, 2, 3, 3, 3] in the network" in heard.text


def test_a_poor_match_is_bad_input_and_trains_nothing(nested, scans, tmp_path):
    save(tmp_path / "wide.pt", channels=[6, 12])
    with pytest.raises(InputError, match=r"fits the network poorly(.|\n)*--no-pretrained"):
        api.train(nested, data=scans, weights="wide.pt", out="run")
    assert not (tmp_path / "run" / "models" / "model.pt").exists()
