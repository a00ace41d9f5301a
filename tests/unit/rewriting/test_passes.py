import pytest
from support import flat_config, nested_config, overlay, write_bundle

from bundle_trainer import api
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError


@pytest.fixture
def plan(tmp_path, scans):
    def make(config, multi_gpu=None, **options):
        bundle = write_bundle(tmp_path / "b", config, multi_gpu=multi_gpu)
        planned = api.plan(bundle, **{"data": scans} | options)
        return Config(planned.config), "\n".join(planned.warnings)

    return make


def test_a_dataset_that_finds_its_own_files_gives_way_and_leaves_its_transform(plan):
    own = {"_target_": "DecathlonDataset", "task": "Task09_Spleen", "transform": "@train::preprocessing"}
    config = nested_config()
    config["train"]["dataset"] = own
    dataset = plan(config)[0]["train#dataset"]
    assert (dataset["_target_"], dataset["transform"], "task" in dataset) == ("Dataset", own["transform"], False)


def test_a_stream_is_refused_for_several_ranks(plan):
    config = flat_config()
    config["fit_set"]["_target_"] = "IterableDataset"
    with pytest.raises(InputError, match="cannot divide a stream"):
        plan(config, procs=2)


def test_the_authors_data_is_not_closed_and_is_named_where_it_is_still_read(plan):
    config = flat_config() | {"file": "$open('/an/authors/list')", "fit_cases": "$json.load(@file) + @pairs"}
    config |= {"finalize": ["$@file.close()"], "rate": "$len(@images) / 1000"}
    planned, warnings = plan(config)
    assert "file" not in planned.reachable("initialize", "run", "finalize")
    assert "still reads its own data through `images`" in warnings


def test_a_partition_for_each_rank_gives_way_to_a_sampler(plan):
    partition = "$monai.data.partition_dataset(data=@pairs, num_partitions=2)[dist.get_rank()]"
    multi_gpu = {"train#dataset#data": partition, "initialize": overlay()["initialize"]}
    planned, _ = plan(nested_config(), multi_gpu, data=None, procs=2)
    assert (planned["train#dataset#data"], planned.kind("train#dataloader#sampler")) == ("@pairs", "DistributedSampler")


def test_options_without_effect_are_warned_of(plan):
    config = nested_config()
    config["lr_scheduler"]["T_max"] = 77
    options = {"epochs": 5, "amp": True, "non_blocking": True, "set": {"dataset_dir": "/x", "epochs": 9}}
    warnings = plan(config, **options)[1]
    for expected in (
        "lr_scheduler#T_max",
        "--amp has no",
        "--non-blocking has no",
        "--set dataset_dir",
        "--set epochs",
    ):
        assert expected in warnings


def test_an_ordinary_plan_warns_of_nothing(plan):
    assert plan(nested_config(), overlay(), procs=2, epochs=3, lr=0.1, set={"network_def#channels": [2, 4]})[1] == ""


def test_lr_reaches_a_one_cycle_schedule(plan):
    cycle = {
        "_target_": "torch.optim.lr_scheduler.OneCycleLR",
        "optimizer": "@optimizer",
        "max_lr": 1,
        "total_steps": 2,
    }
    assert plan(nested_config() | {"lr_scheduler": cycle}, lr=0.5)[0]["lr_scheduler#max_lr"] == 0.5


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"optimizer": "$torch.optim.Adam(@network.parameters())"}, {"lr": 0.1}, "--lr cannot be applied"),
        ({}, {"val_split": 0, "patience": 2}, "--patience needs a validation"),
        ({}, {"data": None, "val_split": 0.3}, "Add --data"),
        ({}, {"gpus": "0"}, "--device cpu"),
        ({}, {"weights": "absent.pt"}, "Cannot read the weights"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused_before_any_folder_exists(
    plan, tmp_path, changes, options, message
):
    with pytest.raises(InputError, match=message):
        plan(nested_config() | changes, **options)
    assert not (tmp_path / "runs").exists()


def test_the_default_folder_is_outside_the_bundle_even_from_inside_it(nested, scans, monkeypatch):
    monkeypatch.chdir(nested)
    assert api.plan(".", data=scans).record.folder.parent == nested.parent / "runs"
