import json
import statistics
from pathlib import Path

import pytest
from scan_files import phantom, save, save_pairs, save_rtstruct, save_series, save_slicer
from support import BOTH, bt, nested_config, network, record, rows, snapshot, write_bundle


def test_check_prints_every_fault_as_json_and_exits_2(forked):
    save_pairs("d")
    assert "No faults found" in forked("check", "--data", "d", code=0).stderr
    Path("d/images/c0.nii.gz").write_text("no scan")
    save("d/labels/c1.nii.gz", phantom()[1][1:])
    report = json.loads(forked("check", "--data", "d", "--json", code=2).stdout)
    assert len(report["cases"]) == 5
    assert sorted((one["severity"], one["case"]) for one in report["findings"]) == [("error", "c0"), ("error", "c1")]
    (finding,) = json.loads(forked("check", "--data", "absent", "--json", code=2).stdout)["findings"]
    assert "does not exist" in finding["message"]


def test_train_stops_at_a_fault_before_it_writes_anything(nested, forked):
    save_pairs("d")
    save("d/labels/c1.nii.gz", phantom()[1] * 255)
    done = forked("train", nested, "--data", "d", "--out", "run", "--json", code=2)
    assert "--label-map 255=1" in done.stderr
    assert json.loads(done.stdout)["findings"][0]["case"] == "c1"
    assert not Path("run").exists()


@pytest.mark.long
def test_mixed_formats_with_repairs_train_exactly_as_clean_nifti_also_after_a_resume():
    save_pairs("clean", 6, "c{}/image.nii.gz", "c{}/label.nii.gz")
    for number in range(6):
        (image, mask), folder = phantom(number), Path(f"mixed/c{number}")
        if number < 2:
            series = save_series(folder / "image", image)
            save_rtstruct(
                folder / "RS.dcm", series, {"body": [(0, 9, 0, 9, 0, 9)], "box": [(2, 6 + number, 3, 9, 1, 5)]}
            )
        elif number < 4:
            save(folder / "image.nrrd", image)
            save_slicer(folder / "a.seg.nrrd", {"Box": (3, mask)}, corner=(1, 1, 1))
        else:
            save(folder / "image.mha", image)
            save(folder / "label.nii", 255 * mask[:-2])
    config = nested_config()
    config["train"]["augment"] = [
        {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [8, 8, 16]}
    ]
    config["lr_scheduler"]["T_max"] = 2
    bundle, before = write_bundle(Path("bundle"), config), snapshot("mixed")

    bt("train", bundle, "--data", "clean", "--out", "a")
    done = bt("train", bundle, "--data", "mixed", "--out", "b", "--label-map", "255=1", "--align-labels", "--epochs", 1)
    bt("resume", "b", "--epochs", 2)
    assert rows("b") == rows("a") and len(rows("a")) == 2
    assert "so it is padded" in done.stderr and "count as background: body" in done.stderr
    assert record("b")["settings"]["label_map"] == {"255": 1}
    assert {one["kind"] for one in json.loads(Path("b/findings.json").read_text())["findings"]} >= {"small"}
    assert snapshot("mixed") == before


@pytest.mark.long
def test_real_rgb_slices_train_grouped_by_patient(real_data):
    config = nested_config() | {"network_def": network(spatial_dims=2)}
    config["train"]["augment"] = []
    del config["validate"]["evaluator"]["inferer"]
    options = ["--group-by", "(.*)-IM-", "--label-map", "255=1", "--limit", 8, "--epochs", 1, "--out", "run"]
    bt("train", write_bundle(Path("bundle"), config), "--data", real_data / "sunnybrook", *options)
    split = json.loads(Path("run/split.json").read_text())
    train, val = ({Path(case["image"]).name.split("-IM-")[0] for case in split[side]} for side in ("train", "val"))
    assert len(split["train"]) == 8 and val and train.isdisjoint(val)
    assert record("run")["status"] == "finished"


@pytest.mark.long
def test_cross_validation_validates_each_case_once_and_reports_mean_and_spread(nested, scans):
    options = ["--folds", 3, "--epochs", 1, "--out", "cv", "--json"]
    assert json.loads(bt("train", nested, "--data", scans, *options, "--plan-only").stdout)["status"] == "planned"
    summary = json.loads(bt("resume", "cv", "--min-metric", 2, "--json", code=3).stdout)
    scores = [record(f"cv/fold_{fold}")["best"]["value"] for fold in range(3)]
    assert (summary["mean"], summary["std"]) == pytest.approx((statistics.mean(scores), statistics.stdev(scores)))
    splits = [json.loads(Path(f"cv/fold_{fold}/split.json").read_text()) for fold in range(3)]
    validated = [case["image"] for split in splits for case in split["val"]]
    assert len(validated) == len(set(validated)) == 10

    bt("train", nested, "--data", scans, "--folds", 3, "--fold", 2, "--epochs", 1, "--out", "alone")
    assert rows("alone") == rows("cv/fold_2")
