"""An export reads labels as its run did, and knows the cases that it was trained on."""

import re
import shlex
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigParser
from partial_masks import AFFINE, X, Y, names, scan, write
from scan_files import save
from support import LOAD, nested_config, write_bundle
from whole_image_files import write_table

from bundle_trainer import api
from bundle_trainer.errors import InputError

QUICK = {"max_iterations": 2, "workers": 0, "seed": 0}


def with_values(*values, gap=None):
    """The masks' background, two organs and a rim of the first get these values. Most voxels may get that of `gap`."""

    def drawn(mask):
        whole = np.take(values, np.where((mask == 1) & (Y > 15), 3, mask))
        return whole if gap is None else np.where((X + Y) % 3 == 0, whole, gap)

    return drawn


def parent():
    """Its network has no running statistics, so that training at no rate leaves it as it is."""
    network = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 2, "kernel_size": 3, "padding": 1}
    return write_bundle(Path("parent"), nested_config() | {"network_def": network})


def stock_label(export, case):
    parser = ConfigParser()
    parser.read_config(export / "configs" / "train.json")
    return np.asarray(parser.get_parsed_content("validate#dataset#transform")(dict(case.fields))["label"])


def masks_in(folder):
    return np.stack([nib.load(file).dataobj for file in sorted(Path(folder).glob("*.nii.gz"))])


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("drawn", "options", "outputs"),
    [
        (with_values(0, 1, 2, 7), {"label_map": "2=5,1=9,7=9"}, (0, 2, 1, 2)),
        (with_values(4, 1, 2, 1, gap=0), {"label_map": "0=255,4=0", "ignore_label": 255}, (0, 1, 2, 1)),
        long(with_values(1, 2, 3, 4), {"label_map": "1=0,2=1,3=2,4=3"}, (0, 1, 2, 3)),
        long(with_values(1, 2, 3, 4), {"label_map": "1=0,2=1,3=2,4=2"}, (0, 1, 2, 2)),
        long(with_values(0, 1, 2, 3), {"label_map": "1=2,2=1,3=0"}, (0, 2, 1, 0)),
        long(with_values(0, 1, 2, 8, gap=9), {"label_map": "8=9", "ignore_label": 9}, None),
        long(with_values(1, 2, 3, 2, gap=0), {"label_map": "0=3,1=0,2=1,3=2", "ignore_label": 3}, (0, 1, 2, 1)),
        long(with_values(255, 0, 2, 0), {"label_map": "255=0,0=255"}, (0, 2, 1, 2)),
        long(with_values(0, 1, 2, 7), {"label_map": "7=1", "regions": "all=1+2,second=2"}, None),
        long(with_values(4, 1, 2, 1, gap=0), {"label_map": "0=9,4=0", "ignore_label": 9, "regions": "a=1+2,b=2"}, None),
    ],
)
def test_an_export_reads_the_masks_as_its_run_did(drawn, options, outputs):
    data = write("scans", range(5), drawn)
    classes = {} if "regions" in options else {"classes": "auto"}
    run = api.train(parent(), data=data, **classes, **options, **QUICK)
    scores = api.evaluate(run, data=data).scores["cases"]
    api.predict(run, data / "images", out="by_run")
    trained = run
    for generation in ("first", "second"):
        export = api.export(trained, generation, check=False)
        card = (export / "docs" / "README.md").read_text().splitlines()
        assert shlex.split(next(line for line in card if "bt train" in line)) == ["bt", "train", ".", "--data", "CASES"]
        for own, row in zip(scores, api.evaluate(export, data=data).scores["cases"], strict=True):
            assert (row["dice"], row["true_volume"]) == (own["dice"], own["true_volume"])
        api.predict(export, data / "images", out=f"by_{generation}")
        np.testing.assert_array_equal(masks_in(f"by_{generation}"), masks_in("by_run"), generation)
        if outputs:
            in_file = np.asarray(nib.load(run.split.val[0].fields["label"]).dataobj)
            label, pairs = stock_label(export, run.split.val[0])[0], run.record.settings.label_map
            is_known = np.vectorize(lambda value: pairs.get(value, value))(in_file) != options.get("ignore_label")  # noqa: B023
            whole = with_values(*outputs)(scan(int(run.split.val[0].name[-2:]))[1])
            assert np.array_equal(label[is_known], whole[is_known])
            assert (label[~is_known] > max(outputs)).all()  # It stops MONAI, which cannot ignore a label.
        trained = api.train(export, data=data, lr=1e-30, **QUICK)
        assert trained.record.before == pytest.approx(run.record.best.value, abs=1e-5)
    assert api.compare(run, "by_run", data=data, regions=options.get("regions"))["pairs"][0][
        "difference"
    ] == pytest.approx(0, abs=1e-3)


def renamed(data):
    """Return a copy in which each case has the name of the one before."""
    for file in data.glob("*/*.nii.gz"):
        (folder := Path("renamed", file.parent.name)).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"case{(int(file.name[4:6]) + 1) % 10:02}.nii.gz")
    return Path("renamed").absolute()


def test_a_run_and_its_export_know_their_scans_under_other_names(heard):
    data = write("scans", range(10), lambda mask: mask == 1)
    run = api.train(parent(), data=data, split_seed=3, **QUICK)
    export, moved = api.export(run, "export", check=False), renamed(data)
    validated = sorted(f"case{(int(name[4:]) + 1) % 10:02}" for name in names(run.split.val))
    assert names(api.plan("parent", data=moved).split.val) != validated
    assert names(api.plan(run.folder, data=moved).split.val) == validated
    assert names(api.plan(export, data=moved, on_event=heard).split.val) == validated
    assert "data leakage" not in heard.text
    assert "trained on 8 cases" in api.evaluate(export, data=moved).scores["trained_on"][0]
    api.plan(export, data=moved, val_split=0.5, on_event=heard)
    assert "The starting weights were trained on" in heard.text

    others = write("others", range(10, 15), lambda mask: mask == 1)
    tuned = api.train(export, data=others, **QUICK)
    assert len(tuned.split.val) == 1
    for target in (tuned, api.export(tuned, "again", check=False)):
        assert "trained on 8 cases" in api.evaluate(target, data=moved).scores["trained_on"][0]
    assert not re.sub(r"\W|train|val|[0-9a-f]{16}", "", (export / "models" / "seen_scans.json").read_text())


def test_runs_that_leave_other_things_undrawn_are_compared_only_by_one_rule():
    data, bundle = write("scans", range(5)), parent()
    runs = [
        api.train(bundle, data=data, classes="auto", undrawn=kind, out=kind, **QUICK) for kind in ("classes", "none")
    ]
    with pytest.raises(InputError, match="--undrawn classes or --undrawn none"):
        api.compare(*runs)
    assert api.compare(*runs, undrawn="none")["cases"] == 1


def test_an_image_that_the_crop_would_leave_empty_is_refused_with_the_reason():
    config = nested_config()
    config["train"]["load"] = [
        *LOAD[:2],
        {"_target_": "CropForegroundd", "keys": ["image", "label"], "source_key": "image"},
    ]
    config["train"]["load"] += [
        {"_target_": "Spacingd", "keys": ["image", "label"], "pixdim": [1.5, 1.5, 3], "mode": "nearest"}
    ]
    run = api.train(write_bundle(Path("b"), config), data=write("scans", range(3), lambda mask: mask == 1), **QUICK)
    save(Path("negative.nii.gz"), -scan(0)[0], AFFINE)
    assert "no value above 0" in api.predict(run, "negative.nii.gz", out="masks").failed["negative"]


@pytest.mark.long
def test_an_export_reads_classes_as_its_run_did():
    table = write_table("scans", count=20)
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},grade", *(f"{row},{(1, 2, 3, 9)[at % 4]}" for at, row in enumerate(rows))]))
    cases = {"data": table, "labels": "grade"}
    run = api.train(label_map="1=0,2=1,3=2", ignore_label=9, set={"block_inplanes": [8] * 4}, **cases, **QUICK)
    export = api.export(run, "export", check=False)
    own, exported = (api.evaluate(target, **cases).scores for target in (run, export))
    assert len(own["cases"]) == 15 and exported["mean"] == pytest.approx(own["mean"])
    assert api.train(export, **cases, **QUICK).record.before == pytest.approx(run.record.best.value)
