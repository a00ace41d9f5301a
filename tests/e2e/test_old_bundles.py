"""Bundles that were written for an older MONAI, NumPy or torch, or for another machine."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.networks.nets import UNet
from support import BOTH, LOAD, nested_config, network, rows, weights, write_bundle

from bundle_trainer import api
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.bundle.inference import frame
from bundle_trainer.bundle.merge import migrate
from bundle_trainer.compat import removed_transforms
from bundle_trainer.compat.old_bundles import ALIASES, migrated, with_current_names
from bundle_trainer.errors import InputError

ONE_STEP = {"max_iterations": 1, "val_split": 0, "speed": "off"}
VOLUME = torch.arange(24.0).reshape(2, 3, 4)


class Marks:
    """Leaves a file behind when it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def built(component):
    config = Config({"it": component})
    assert migrate(config)
    return ConfigParser(config.content).get_parsed_content("it")


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        ({"_target_": "AddChanneld"}, {"x": VOLUME[None]}),
        ({"_target_": "monai.transforms.AsChannelFirstD"}, {"x": VOLUME.permute(2, 0, 1)}),
        ({"_target_": "AsChannelFirstd", "channel_dim": 1}, {"x": VOLUME.permute(1, 0, 2)}),
        ({"_target_": "SplitChanneld"}, {"x_0": VOLUME[:1], "x_1": VOLUME[1:]}),
        ({"_target_": "SplitChanneld", "channel_dim": 1}, {"x_2": VOLUME[:, 2:]}),
    ],
)
def test_a_removed_transform_gives_what_it_gave(old, expected):
    result = built(old | {"keys": "x"})({"x": MetaTensor(VOLUME)})
    assert all(torch.equal(result[key].affine, torch.eye(4).double()) for key in expected)
    assert {key: result[key].tolist() for key in expected} == {key: each.tolist() for key, each in expected.items()}


@pytest.mark.parametrize(
    "old",
    [
        {"_target_": "RandZoomd", "keys": "x", "min": 0.9, "max": 1.1},
        {
            "_target_": "RandZoomBoxd",
            "image_keys": "x",
            "box_keys": "box",
            "box_ref_image_keys": "x",
            "label_keys": "y",
        },
    ],
)
def test_an_argument_that_never_counted_does_not_fail_a_zoom_that_shrinks(old):
    zoom = built(old | {"prob": 1, "min_zoom": 0.5, "max_zoom": 0.5})
    assert zoom({"x": MetaTensor(torch.ones(1, 8, 8)), "box": torch.tensor([[2.0, 2, 6, 6]])})["x"].shape == (1, 8, 8)


def test_a_removed_argument_stays_for_those_that_refer_to_it_and_a_bundles_own_class_is_left_alone():
    own = {"_target_": "scripts.SwinUNETR", "img_size": "@net#img_size"}
    vit = {"_target_": "ViT", "pos_embed": "conv"}
    config = Config({"net": {"_target_": "SwinUNETR", "img_size": 96}, "own": own, "vit": vit, "as": "@vit#pos_embed"})
    assert len(migrate(config)) == 2
    assert (config["net"], config["vit"]) == ({"_target_": "SwinUNETR"}, {"_target_": "ViT", "proj_type": "conv"})
    assert (config.value("own#img_size"), config.value("as")) == (96, "conv")


def test_each_alias_is_lent_to_the_bundle_alone_and_only_for_the_run(tmp_path):
    names = [(module, name) for module in ALIASES for name in ALIASES[module]]
    with migrated(tmp_path):
        for module, name in names:
            exec(compile(f"from {module} import {name}", tmp_path / "old.py", "exec"), {})
        assert not hasattr(np, "product")
    with pytest.raises(ImportError):
        exec(compile("from numpy import product", tmp_path / "old.py", "exec"), {})


@pytest.mark.parametrize(
    "form", ["import {0}; {0}.{1}", "from {0} import {1}; {1}", "from {0} import (\n{1} as x,\n__name__ as y); x, y"]
)
def test_an_export_spells_each_removed_name_so_that_it_runs_without_bt(form, tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "__init__.py").touch()
    shutil.copy(removed_transforms.__file__, tmp_path / "scripts")
    with one_bundle(tmp_path):
        import_from(str(tmp_path))
        for module, names in ALIASES.items():
            for name in names:
                exec(with_current_names(form.format(module, name)), {})


def test_set_defines_an_id_that_the_bundle_leaves_open_and_reaches_its_inference_config(tmp_path, scans):
    config = nested_config() | {"smallest": 1}
    config["optimizer"]["lr"] = "@rate"
    bundle = write_bundle(tmp_path / "b", config)
    inference = frame().content | {"network_def": network(), "smallest": 1}
    steps = [{"_target_": "AsDiscreted", "keys": "pred", "argmax": True}]
    steps.append({"_target_": "RemoveSmallObjectsd", "keys": "pred", "min_size": "@smallest"})
    inference["postprocessing"] = {"_target_": "Compose", "transforms": steps}
    inference["preprocessing"] = {"_target_": "Compose", "transforms": [LOAD[0] | {"keys": "image"}]}
    (bundle / "configs" / "infer.yaml").write_text(json.dumps(inference))
    with pytest.raises(InputError, match="--set ID=VALUE"):
        api.train(bundle, data=scans, **ONE_STEP)
    with pytest.raises(InputError, match="no such id"):
        api.train(bundle, data=scans, set={"rates": 0.1}, **ONE_STEP)
    run = api.train(bundle, data=scans, set={"rate": 0.125, "smallest": 7}, **ONE_STEP)
    stored = run.read("model.json")["inference"]
    assert run.metrics[0]["lr"] == 0.125 and (stored["file"], stored["config"]["smallest"]) == ("infer.yaml", 7)
    assert json.loads((api.export(run, "exported") / "configs" / "train.json").read_text())["rate"] == 0.125


def test_an_aged_bundle_trains_and_predicts_with_each_migration_announced(tmp_path, scans, heard):
    config = nested_config() | {"size": "$scripts.volume([1, 2])"}
    config["network_def"]["dimensions"] = config["network_def"].pop("spatial_dims")
    config["train"]["load"] = [LOAD[0], {"_target_": "AddChanneld", "keys": BOTH}]
    config["train"]["dataloader"]["batch_size"] = "@size"
    error = {"_target_": "IgniteMetric", "metric_fn": {"_target_": "MAEMetric"}}
    error["output_transform"] = "$monai.handlers.from_engine(['pred', 'label'])"
    config["validate"]["evaluator"]["additional_metrics"] = {"error": error}
    scripts = "import numpy as np\nfrom numpy import alltrue\ndef volume(shape): return int(np.product(shape))"
    run = api.train(write_bundle(tmp_path / "b", config, scripts=scripts), data=scans, epochs=1, on_event=heard)
    assert 0 <= run.metrics[0]["error"] <= 1
    for name in ("dimensions", "AddChanneld", "IgniteMetric,", "numpy.product", "numpy.alltrue"):
        assert heard.text.count(name) == 1
    heard.clear()
    api.predict(run, [scans.with_name("case0_image.nii.gz")], out="masks", on_event=heard)
    assert list(Path("masks").rglob("*.nii.gz")) and "dimensions" in heard.text


def test_boolean_and_integer_labels_train_as_their_numbers_do(tmp_path, scans, heard):
    losses = []
    for dtype in ("bool", "uint8", "float32"):
        config = nested_config() | {"loss": {"_target_": "DiceLoss", "sigmoid": True, "squared_pred": True}}
        config["network_def"]["out_channels"] = 1
        config["train"]["augment"] = [{"_target_": "CastToTyped", "keys": "label", "dtype": f"$torch.{dtype}"}]
        losses.append(
            rows(api.train(write_bundle(tmp_path / dtype, config), data=scans, on_event=heard, **ONE_STEP).folder)
        )
    assert losses[0] == losses[1] == losses[2] and heard.text.count("passed as floats") == 2


def with_settings_file(tmp_path, content=None):
    config = nested_config() | {"file": "$@bundle_root + '/search.pt'"}
    config["found"] = "$torch.load(@file, map_location=torch.device('cuda'))"
    config["optimizer"]["lr"] = "$float(@found['rates'][0] * torch.ones(1).cuda())"
    bundle = write_bundle(tmp_path / "b", config)
    if content:
        torch.save(content, bundle / "search.pt")
    return bundle


def test_the_bundles_own_load_reads_arrays_and_cuda_means_the_runs_device(tmp_path, scans, heard):
    bundle = with_settings_file(tmp_path, {"rates": np.array([0.25])})
    assert api.train(bundle, data=scans, on_event=heard, **ONE_STEP).metrics[0]["lr"] == 0.25
    assert "NumPy's values" in heard.text


def test_the_bundles_own_load_unpickles_objects_only_with_the_flag(tmp_path, scans, heard):
    bundle = with_settings_file(tmp_path, {"rates": [0.25], "extra": Marks()})
    with pytest.raises(InputError, match="--allow-pickle"):
        api.train(bundle, data=scans, **ONE_STEP)
    assert not Path("unpickled").exists()
    api.train(bundle, data=scans, allow_pickle=True, on_event=heard, **ONE_STEP)
    assert Path("unpickled").exists() and "may run any code" in heard.text


def test_a_pickled_network_serves_as_weights_only_with_the_flag(nested, scans):
    whole = UNet(**{key: value for key, value in network().items() if key != "_target_"})
    (nested / "models").mkdir()
    torch.save(whole, nested / "models" / "model.pt")
    with pytest.raises(InputError, match="--allow-pickle"):
        api.train(nested, data=scans, **ONE_STEP)
    run = api.train(nested, data=scans, allow_pickle=True, lr=1e-30, **ONE_STEP)
    name, kernel = next(whole.named_parameters())
    assert weights(run.model)[name] == kernel.tolist()


def test_a_missing_file_is_foreseen_by_the_plan_and_refused_until_it_is_there(tmp_path, scans):
    bundle = with_settings_file(tmp_path)
    with pytest.raises(InputError, match=r"needs the file .*search\.pt.*--set file=FILE"):
        api.train(bundle, data=scans, out="run", **ONE_STEP)
    assert "search.pt" in "".join(api.plan(bundle, data=scans).warnings)
    torch.save({"rates": [0.25]}, bundle / "search.pt")
    assert api.resume("run").model.exists()


def test_only_a_package_that_training_cannot_do_without_is_refused(tmp_path, scans):
    config = nested_config() | {"imports": ["$import absent_plots as plots"], "final": False}
    config["run"] = ["$plots.show() if @final else None", *config["run"]]
    config["train"]["handlers"].append({"_target_": "absent_board.Handler", "_disabled_": "$not @final"})
    bundle = write_bundle(tmp_path / "b", config)
    assert api.train(bundle, data=scans, **ONE_STEP).model.exists()
    with pytest.raises(InputError, match=r"missing: pip install absent_board\n"):
        api.train(bundle, data=scans, set={"final": True})


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("torch.ones(1).cuda()", r"needs CUDA at .*__init__\.py:3"),
        ("open('/an/authors/list.csv')", r"needs the file /an/authors/list\.csv"),
        ("raise urllib.error.URLError('no route')", "needs a download"),
        ("monai.utils.optional_import('absent_lazily')[0].use()", "pip install absent_lazily"),
    ],
)
def test_what_a_script_lacks_is_named_before_training(tmp_path, scans, statement, message):
    if "cuda" in statement and torch.cuda.is_available():
        pytest.skip("this machine has CUDA")
    scripts = f"import monai, torch, urllib.error\ndef prepare():\n {statement}"
    bundle = write_bundle(tmp_path / "b", nested_config() | {"initialize": ["$scripts.prepare()"]}, scripts=scripts)
    with pytest.raises(InputError, match=message):
        api.train(bundle, data=scans)


def test_a_python_workflow_is_refused_as_one(tmp_path):
    bundle = write_bundle(tmp_path / "b", {}, scripts="class Flow(BundleWorkflow): ...")
    (bundle / "configs" / "train.json").unlink()
    with pytest.raises(InputError, match=r"Python workflow in scripts/__init__\.py"):
        api.train(bundle)


def test_a_stage_starts_from_the_weights_that_it_saves(tmp_path):
    config = nested_config()
    config["validate"]["handlers"][0]["key_metric_filename"] = "first.pt"
    bundle = write_bundle(tmp_path / "b", {})
    (bundle / "configs" / "train_first.json").write_text(json.dumps(config))
    (bundle / "models").mkdir()
    for name in ("model.pt", "first.pt"):
        (bundle / "models" / name).touch()
        assert api.inspect(bundle, config="train_first.json").weights.name == name


def test_no_pretrained_skips_weights_that_a_network_fetches_by_url(tmp_path, scans):
    config = nested_config() | {"network_def": {"_target_": "HoVerNet", "pretrained_url": "file:///absent.pt"}}
    planned = api.plan(write_bundle(tmp_path / "b", config), data=scans, pretrained=False)
    assert planned.config["network_def"]["pretrained_url"] is None


def test_what_a_script_finds_or_makes_by_itself_is_not_missing(tmp_path, scans):
    scripts = """
import os, sys, torch
sys.path.insert(0, os.path.dirname(__file__))
from tiny_blocks import Loss
def prepare(path): torch.save(0.25, path)
"""
    config = nested_config() | {"loss": {"_target_": "scripts.Loss", "to_onehot_y": True}, "prior": "prior.pt"}
    config |= {"initialize": ["$scripts.prepare(@prior)"], "device": "$['cpu', 'cuda'][torch.cuda.is_available()]"}
    config["optimizer"]["lr"] = "$torch.load(@prior)"
    bundle = write_bundle(tmp_path / "b", config, scripts=scripts)
    (bundle / "scripts" / "tiny_blocks.py").write_text("from monai.losses import DiceLoss as Loss")
    assert api.train(bundle, data=scans, **ONE_STEP).metrics[0]["lr"] == 0.25


def test_evaluation_keeps_the_migrations_of_training(tmp_path, scans):
    config = nested_config() | {"loss": {"_target_": "DiceLoss", "sigmoid": True, "squared_pred": True}}
    config["network_def"] |= {"out_channels": 1, "dropout": "$torch.load(@bundle_root + '/rate.pt')[0]"}
    config["train"]["load"] = [*LOAD, {"_target_": "CastToTyped", "keys": "label", "dtype": "$torch.bool"}]
    config["validate"]["evaluator"]["postprocessing"] = {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0}
    torch.save([0.1, Marks()], write_bundle(tmp_path / "b", config) / "rate.pt")
    run = api.train("b", data=scans, max_iterations=1, allow_pickle=True)
    assert 0 < api.evaluate(run).scores["mean"]["loss"] < 1
