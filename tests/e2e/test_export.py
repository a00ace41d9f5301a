import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import load_net_with_metadata
from support import nested_config, write_bundle
from tuned import OBLIQUE, relabel, resampling_config

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.export import programs

# Stock MONAI, in a process that cannot import this package.
STOCK = """
import sys
sys.modules["bundle_trainer"] = None
from monai.bundle import run, verify_net_in_out
for root, config, images in zip(*[iter(sys.argv[1:])] * 3):
    files = {"config_file": f"{root}/configs/{config}", "meta_file": f"{root}/configs/metadata.json"}
    run(**files, bundle_root=root, dataset_dir=images, output_dir=f"{root}-masks", logging_file=False)
    verify_net_in_out("network_def", **files, n=2)
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory, scans):
    """The starter, with other classes, channels, filters and patches than its inference config has."""
    folder = tmp_path_factory.mktemp("export")
    data = relabel(scans, folder / "private_scans", {"1": "$import this", "9": "rim"}, channels=2, affine=OBLIQUE)
    bundle = api.new("seg3d", folder / "bundle")
    (bundle / "models").mkdir()
    (bundle / "models" / "model.ts").write_text("stale")
    (bundle / "configs" / "datalist.json").write_text(data.read_text())
    changes = {
        "patch_size": [16] * 3,
        "network_def#filters": [4, 4, 4, 4],
        "dataset_dir": data.parent,
        "num_workers": 0,
    }
    run = api.train(bundle, data=data, classes="auto", set=changes, epochs=10, lr=0.03, out=folder / "run")
    return run, data.parent, api.export(run, folder / "shipped", torchscript=True, onnx=True, check=False)


@pytest.mark.long
def test_stock_monai_writes_the_masks_that_bt_does(exported, scans, tmp_path):
    mapped = relabel(scans, tmp_path / "mapped", names={"255": "box"}, values={1: 255, 9: 255}, affine=OBLIQUE)
    write_bundle(tmp_path / "b", resampling_config())
    metadata = json.loads((tmp_path / "b" / "configs" / "metadata.json").read_text())
    for side, key in (("inputs", "image"), ("outputs", "pred")):
        metadata["network_data_format"][side][key]["dtype"] = "float32"
    (tmp_path / "b" / "configs" / "metadata.json").write_text(json.dumps(metadata))
    plain = api.train(tmp_path / "b", data=mapped, label_map="255=1", epochs=4)
    jobs = [
        (*exported, "inference.yaml", {0, 1, 9}),
        (plain, mapped.parent, api.export(plain, "generated", check=False), "inference.json", {0, 255}),
    ]
    arguments = []
    for number, (_, data, bundle, config, _) in enumerate(jobs):
        (images := tmp_path / f"images{number}").mkdir()
        (images / "new.nii.gz").symlink_to(data / "case0_image.nii.gz")
        arguments += [bundle, config, images]
    done = subprocess.run([sys.executable, "-c", STOCK, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Zen of Python" not in done.stdout
    for number, (run, _, bundle, _, values) in enumerate(jobs):
        stock = nib.load(f"{bundle}-masks/new_seg.nii.gz")
        np.testing.assert_allclose(stock.affine, OBLIQUE, atol=1e-5)
        assert {0, max(values)} <= set(np.unique(stock.dataobj)) <= values
        for target in (run, bundle):
            ours = nib.load(api.predict(target, f"images{number}", out="ours", overwrite=True).files[0])
            np.testing.assert_array_equal(ours.dataobj, stock.dataobj)
    assert api.evaluate("generated", data=mapped).scores["mean"] == api.evaluate(plain, data=mapped).scores["mean"]


def test_an_export_names_no_case_and_no_path(exported):
    run, _, bundle = exported
    files = [file for file in bundle.rglob("*") if file.is_file()]
    with zipfile.ZipFile(bundle / "models" / "model.ts") as archive:
        contents = [*map(Path.read_bytes, files), *map(archive.read, archive.namelist())]
    for private in ("case0", "private_scans", str(run.folder.parent), sys.prefix, "bundle_trainer."):
        assert not any(private.encode() in content for content in contents), private
    assert {"LICENSE", "README.md", "evaluate.yaml", "model.onnx"} <= {file.name for file in files}
    assert not (api.export(run, "plain", check=False) / "models" / "model.ts").exists()


def test_the_metadata_tells_the_new_classes_and_where_the_model_came_from(exported):
    run, _, bundle = exported
    metadata = json.loads((bundle / "configs" / "metadata.json").read_text())
    formats = metadata["network_data_format"]
    assert [name.strip() for name in formats["outputs"]["pred"]["channel_def"].values()][1:] == ["$import this", "rim"]
    assert (formats["outputs"]["pred"]["label_values"], formats["inputs"]["image"]["num_channels"]) == ([0, 1, 9], 2)
    assert (metadata["version"], metadata["provenance"]["parent"]) == ("0.2.0", {"name": "seg3d", "version": "0.1.0"})
    assert metadata["eval_metrics"] == {"val_mean_dice": round(run.record.best.value, 4)}
    assert "| 2 | rim | 9 | 0." in (bundle / "docs" / "README.md").read_text()


def test_an_export_trains_on_as_it_is_and_adapts_again(exported, scans):
    run, data, bundle = exported
    again = api.train(bundle, data=data, max_iterations=1)
    assert again.record.before == pytest.approx(run.record.best.value)
    other = api.train(bundle, data=scans, classes="rim", max_iterations=1, lr=1e-30)
    head = "output_block.conv.conv.weight"
    assert torch.equal(torch.load(other.model)[head], torch.load(run.model)[head][[0, 2]])
    predicted = api.predict(other, scans, out="out")
    assert not predicted.failed
    assert {value for file in predicted.files for value in np.unique(nib.load(file).dataobj)} == {0, 1}


def test_a_program_that_differs_from_the_network_leaves_no_bundle(exported, monkeypatch, tmp_path):
    wrong = replace(programs.FORMATS["TorchScript"], write=lambda network, *_: lambda image: network(image) * 1.01)
    monkeypatch.setitem(programs.FORMATS, "TorchScript", wrong)
    with pytest.raises(InputError, match="output is off by"):
        api.export(exported[0], "wrong", torchscript=True)
    assert not list(tmp_path.iterdir())


def test_scripts_travel_unless_they_name_the_users_files(scans, tmp_path):
    bundle = write_bundle(tmp_path / "b", nested_config(), scripts="SIZE = 8\n")
    run = api.train(bundle, data=scans, max_iterations=1)
    assert (api.export(run, "first", check=False) / "scripts" / "__init__.py").read_text() == "SIZE = 8\n"
    assert "/an/authors" not in (tmp_path / "first" / "configs" / "train.json").read_text()
    with pytest.raises(InputError, match="not an empty folder"):
        api.export(run, "first", check=False)
    (run.bundle_copy / "scripts" / "__init__.py").write_text("SKIP = 'case3_image.nii.gz'\n")
    with pytest.raises(InputError, match="would give away case3_image"):
        api.export(run, "second", check=False)


def test_an_export_fills_an_empty_folder_in_place(exported, tmp_path):
    before = tmp_path.stat().st_ino
    api.export(exported[0], ".", check=False)
    assert tmp_path.stat().st_ino == before
    assert {path.name for path in tmp_path.iterdir()} == {"LICENSE", "configs", "docs", "models", "scripts"}


def test_an_export_keeps_the_whole_label_map_and_its_classes_without_any_metadata(scans, tmp_path):
    bundle = write_bundle(tmp_path / "b", resampling_config())
    (bundle / "configs" / "metadata.json").unlink()
    run = api.train(bundle, data=relabel(scans, tmp_path / "data"), label_map="1=0,9=1", max_iterations=1)
    configs = api.export(run, "out", check=False) / "configs"
    mapping = json.loads((configs / "train.json").read_text())["train"]["load"][1]
    assert dict(zip(mapping["orig_labels"], mapping["target_labels"], strict=True)) == {1: 0, 9: 1}
    formats = json.loads((configs / "metadata.json").read_text())["network_data_format"]
    assert formats["outputs"]["pred"]["label_values"] == [0, 9]


def test_a_transform_that_was_set_by_position_survives_an_inserted_one(scans, tmp_path, heard):
    options = {"classes": "auto", "set": {"train#load#1#strict_check": False}, "max_iterations": 1}
    bundle = write_bundle(tmp_path / "b", nested_config())
    run = api.train(bundle, data=relabel(scans, tmp_path / "data"), on_event=heard, **options)
    assert "has no effect" not in heard.text
    assert '"strict_check": false' in (api.export(run, "out", check=False) / "configs" / "train.json").read_text()


def test_monai_loads_the_torchscript_with_its_metadata_and_config(exported):
    network, metadata, files = load_net_with_metadata(
        str(exported[2] / "models" / "model.ts"), None, ["inference.json"]
    )
    assert metadata == json.loads((exported[2] / "configs" / "metadata.json").read_text())
    assert json.loads(files["inference.json"])["network_def"]["filters"] == [4] * 4
    assert network(torch.zeros(1, 2, 16, 16, 16)).shape == (1, 3, 16, 16, 16)


def test_what_the_parent_said_of_its_organ_scanner_and_authors_is_kept_only_as_credit(nested, scans):
    file = nested / "configs" / "metadata.json"
    parent = json.loads(file.read_text())
    parent |= dict.fromkeys(("name", "task", "description", "data_source", "label_classes"), "spleen in CT")
    parent |= {"authors": "The parent's team", "eval_metrics": {"spleen": 0.96}}
    formats = parent["network_data_format"]
    formats["inputs"]["image"] |= {"modality": "CT", "format": "hounsfield", "channel_def": {"0": "CT"}}
    formats["outputs"]["pred"]["channel_def"]["1"] = "spleen"
    file.write_text(json.dumps(parent))
    run = api.train(nested, data=scans, classes="box", max_iterations=1)
    bundle = api.export(run, "boxes", authors="Our lab", check=False)
    metadata = json.loads((bundle / "configs" / "metadata.json").read_text())
    assert metadata.pop("provenance")["parent_credit"]["authors"] == "The parent's team"
    assert metadata["authors"] == "Our lab"
    assert [word for word in ("spleen", "CT", "hounsfield", "team") if word in json.dumps(metadata)] == []
    assert "by The parent's team" in (bundle / "docs" / "README.md").read_text()
