"""`bt compare`, and `bt evaluate` of a folder of masks and by subgroup."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scan_files import phantom, save, save_pairs, save_slicer
from studies import Spelling, case, write_study
from support import nested_config, write_bundle
from whole_image_files import read_rows, save_rows, write_table

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.model import stored_model


@pytest.fixture(scope="module")
def run(scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return api.train(write_bundle(folder / "b", nested_config()), data=scans, epochs=4, out=folder / "run")


def rater(scans, folder, change=lambda mask: mask):
    Path(folder).mkdir()
    for file in scans.parent.glob("*_label.nii.gz"):
        mask = change(np.asarray(nib.load(file).dataobj))
        nib.save(nib.Nifti1Image(mask, np.eye(4)), Path(folder, file.name.replace("label", "seg")))
    return folder


def test_a_runs_own_masks_score_as_the_run_does(run, scans):
    api.predict(run, scans, out="masks", probabilities=True)
    own, of_masks = (api.evaluate(each, data=scans, out="scores").scores["mean"] for each in (run, "masks"))
    assert of_masks == pytest.approx({metric: own[metric] for metric in of_masks}) and own["dice"] > 0
    pair = api.compare(run, "masks", data=scans)["pairs"][0]
    assert (pair["difference"], pair["p"]) == (0, 1) and "cannot tell" in pair["verdict"]


@pytest.mark.long
def test_the_better_rater_is_named_and_a_model_that_saw_the_cases_is_warned_of(run, scans, forked):
    near, far = (rater(scans, f"off{by}", lambda mask, by=by: np.roll(mask, by, 0)) for by in (1, 2))
    output = forked("compare", far, near, run.folder, "--data", scans, code=0).output
    assert "off1 has a better Dice than off2, by 0.2000" in output and "trained on 8 cases" in output
    pairs = api.compare(far, near, data=scans)["pairs"]
    by_object = ["object_f1", "pq", "count_error", "missed_objects", "false_objects"]
    assert [pair["metric"] for pair in pairs] == ["dice", "hd95", "surface_dice", *by_object]
    assert pairs[0]["p"] == 2 / 2**10 and pairs[0]["interval"] == pytest.approx([0.2, 0.2])


def test_unlike_cases_or_truths_are_refused(run, scans):
    other = api.train(run.record.bundle, data=scans, epochs=1, split_seed=5, out="other")
    with pytest.raises(InputError, match="not scored on the same cases"):
        api.compare(run, other)
    shutil.copytree(scans.parent, "moved")
    for file in Path("moved").glob("*_label.nii.gz"):
        nib.save(nib.Nifti1Image(1 - np.asarray(nib.load(file).dataobj), np.eye(4)), file)
    with pytest.raises(InputError, match="not have the same truth"):
        api.compare(run, api.train(run.record.bundle, data="moved/dataset.json", epochs=1, out="swapped"))


def test_a_missing_mask_or_another_value_is_refused(scans):
    with pytest.raises(InputError, match="--label-map 255=VALUE"):
        api.evaluate(rater(scans, "white", lambda mask: 255 * mask), data=scans)
    assert api.evaluate("white", data=scans, label_map="255=1").scores["mean"]["dice"] == 1
    Path("white/case3_seg.nii.gz").unlink()
    with pytest.raises(InputError, match="no mask for 1 case of 10: case3"):
        api.evaluate("white", data=scans, label_map="255=1")


def test_a_lists_columns_reach_the_scores_and_make_subgroups(run, scans, forked):
    cases = json.loads(scans.read_text())["training"]
    rows = [{key: scans.parent / file for key, file in case.items()} for case in cases]
    table = save_rows(Path("t.csv"), [row | {"Site": "=north" if at < 3 else "south"} for at, row in enumerate(rows)])
    assert "south" in forked("evaluate", run.folder, "--data", table, "--by", "site", "--out", "out", code=0).output
    south = [float(row["dice_box"]) for row in read_rows("out/scores.csv") if row["site"] == "south"]
    subgroups = json.loads(Path("out/scores.json").read_text())["subgroups"]
    assert len(south) == 7 and subgroups["south"]["mean"]["dice"] == pytest.approx(np.mean(south))
    assert read_rows("out/scores.csv")[0]["site"] == "'=north"
    with pytest.raises(InputError, match="no column 'sight'"):
        api.evaluate(run, data=table, by="sight")


def test_named_segments_are_read_by_their_names_also_as_regions():
    image, box = phantom()
    truth = box * np.where(np.arange(box.shape[1]) < 5, 9, 5).astype(np.uint8)[:, None]
    save("scans/images/a.nii.gz", image)
    save("scans/labels/a.nii.gz", truth)
    save_slicer("parts/a.seg.nrrd", {"Core": (1, truth == 9), "Rim": (2, truth == 5)})
    save_slicer("nested/a.seg.nrrd", {"core": (1, truth == 9), "whole": (1, truth > 0)})
    assert api.evaluate("parts", data="scans", classes="rim,core").scores["mean"]["dice"] == 1
    assert api.evaluate("nested", data="scans", regions="whole=5+9,core=9").scores["mean"]["dice"] == 1
    with pytest.raises(InputError, match="segment 'Core', and none for the class class_5"):
        api.evaluate("parts", data="scans")
    with pytest.raises(InputError, match="segment 'Rim', and none for the class whole"):
        api.evaluate("parts", data="scans", regions="whole=5+9,core=9")


def with_classes_in_order(table, names):
    cases = [{"image": str(table.parent / row["image"]), "label": names.index(row["kind"])} for row in read_rows(table)]
    Path(f"{names[0]}.json").write_text(json.dumps({"labels": dict(enumerate(names)), "training": cases}))
    return f"{names[0]}.json"


def test_the_order_of_a_classifiers_outputs_has_no_say():
    table, small = write_table("scans"), {"steps_per_epoch": 20, "block_inplanes": [8, 8, 8, 8]}
    runs = []
    for order in (["plain", "spotted"], ["spotted", "plain"]):
        runs.append(api.train(data=with_classes_in_order(table, order), epochs=1, set=small, out=order[0]))
        assert list(stored_model(runs[-1]).classes) == order
    result = api.compare(*runs, data=write_table("few", count=8), labels="kind")
    for pair in result["pairs"]:
        one, other = (result["means"][pair[side]][pair["metric"]] for side in "ab")
        assert pair["difference"] == pytest.approx(other - one)
    wider = api.train(runs[0].record.bundle, data="plain.json", classes=3, epochs=1, set=small, out="wider")
    with pytest.raises(InputError, match="Compare models of the same outputs"):
        api.compare(runs[0], wider)


def test_a_model_is_compared_with_masks_on_cases_that_lack_one_of_its_classes(scans):
    bundle = write_bundle(Path("b").absolute(), nested_config())
    wider = api.train(bundle, data=scans, classes=3, epochs=4, out="wider")
    result = api.compare(wider, rater(scans, "same"), data=scans)
    own = api.evaluate(wider, data=scans).scores["classes"]["class_1"]["mean"]["dice"]
    assert result["pairs"][0]["difference"] == pytest.approx(1 - own) == 1 - result["means"][str(wider.folder)]["dice"]


def test_python_refuses_the_options_of_other_commands_and_says_little_of_an_array(run, scans):
    with pytest.raises(InputError, match="predict has no option epochs or label_map"):
        api.predict(run, scans, out="masks", epochs=5, label_map="1=7")
    for command in (api.evaluate, api.compare, api.inspect):
        with pytest.raises(InputError, match="has no option lr"):
            command(run, lr=1)
    with pytest.raises(InputError, match=r"^predict takes paths.{,100}$"):
        api.predict(run, np.zeros((64, 64, 64)), out="masks")
    assert not Path("masks").exists()


def test_classes_are_matched_by_name_however_models_data_and_folders_number_them():
    for name, values in (("a", (1, 2)), ("b", (2, 1))):
        write_study("pictures", Spelling(root=name, listed_in="folders", values=values), ".")
        Path(name, "dataset.json").write_text(json.dumps({"labels": dict(zip(values, ("rim", "core"), strict=True))}))
        api.train(data=name, epochs=1, set={"steps_per_epoch": 60}, workers=0, out=f"run_{name}")
    own = api.evaluate("run_b", data="b").scores["mean"]["dice"]
    api.predict("run_b", "a/images", out="masks")
    means = api.compare("run_a", "run_b", "masks", data="a")["means"]
    assert own > 0.8 and [means[name]["dice"] for name in ("run_b", "masks")] == pytest.approx([own, own])
    with pytest.raises(InputError, match="matched by their names, so drop --label-map"):
        api.compare("run_a", "run_b", data="a", label_map="1=2,2=1")

    for merging in ("2=1", "1=0"):
        with pytest.raises(InputError, match="but the model still predicts that"):
            api.compare("run_a", "masks", data="a", label_map=merging)
    with pytest.raises(InputError, match="but this model writes it as"):
        api.predict("run_a", next(Path("a/images").iterdir()), out="masks", overwrite=True)

    shutil.copytree("a", "plain", ignore=shutil.ignore_patterns("*.json"))
    with pytest.raises(InputError, match="as in --label-map 2=1,1=2"):
        api.compare("run_a", "run_b", data="plain")
    assert api.evaluate("run_b", data="plain", label_map="2=1,1=2").scores["mean"]["dice"] == pytest.approx(own)

    for kept, name in enumerate(("rim", "core"), 1):
        shutil.copytree("a", name)
        Path(name, "dataset.json").write_text(json.dumps({"labels": {name: 1}}))
        for file in Path(name, "labels").iterdir():
            Image.fromarray(np.uint8(np.asarray(Image.open(file)) == kept)).save(file)
        assert api.compare("run_b", "masks", data=name)["pairs"][0]["difference"] == 0

    exports = [api.export(f"run_{name}", f"export_{name}", check=False) for name in "ab"]
    for home in (exports[1], Path("run_b")):
        with pytest.raises(InputError, match="trained for background, core, rim, but the bundle has"):
            api.predict(exports[0], "a/images", weights=home / "models/model.pt", out="other")
    assert api.predict(exports[0], "a/images", weights="run_a/models/model.pt", out="other").done

    shutil.rmtree("masks/.bt")
    with pytest.raises(InputError, match=r"lies on the true .* name them in its dataset"):
        api.evaluate("masks", data="a")
    assert api.evaluate("masks", data="a", force=True).scores["mean"]["dice"] < 0.1
    Path("masks/dataset.json").write_text('{"labels": {"background": 0, "core": 1, "rim": 2}}')
    assert api.evaluate("masks", data="a").scores["mean"]["dice"] == pytest.approx(own)


def test_segments_of_other_names_and_palettes_in_another_order_are_not_scored_by_their_numbers():
    colours = {"rim": (0, 128, 0), "core": (128, 0, 0)}
    for name, order in (("a", ["rim", "core"]), ("b", ["core", "rim"]), ("c", ["rim", "core"])):
        write_study("pictures", Spelling(root=name, listed_in="folders"), ".")
        for file in Path(name, "labels").iterdir():
            picture = Image.fromarray(
                np.take([0, 1 + order.index("rim"), 1 + order.index("core")], Image.open(file)).astype(np.uint8)
            )
            picture.putpalette([0, 0, 0, *colours[order[0]], *colours[order[1]]])
            picture.save(file)
    Path("c/labelmap.txt").write_text("background:0,0,0::\nwall:0,128,0::\nlumen:128,0,0::\n")
    run = api.train(data="a", classes="rim,core", epochs=1, set={"steps_per_epoch": 2}, workers=0, out="run")
    with pytest.raises(InputError, match="in the masks' palette, but was"):
        api.evaluate(run, data="b")
    mapped, own = api.evaluate(run, data="b", label_map="1=2,2=1"), api.evaluate(run, data="a")
    assert mapped.scores["mean"] == own.scores["mean"]
    with pytest.raises(InputError, match="segments are wall, lumen, but the model's classes are rim, core"):
        api.evaluate(run, data="c")


def test_regions_are_matched_by_what_their_values_mean_in_runs_exports_and_folders():
    described = {
        "a": ((1, 2), {"rim": 1, "core": 2}),
        "b": ((2, 1), {"core": 1, "rim": 2}),
        "c": ((2, 1), {"whole": [1, 2], "core": 1}),
    }
    for name, (values, labels) in described.items():
        write_study("pictures", Spelling(root=name, listed_in="folders", values=values), ".")
        Path(name, "dataset.json").write_text(json.dumps({"labels": labels}))
    run = api.train(data="a", regions="whole=1+2,core=2", epochs=1, set={"steps_per_epoch": 90}, workers=0, out="run")
    own = api.evaluate(run, data="a").scores["mean"]["dice"]
    export, masks = api.export(run, "export", check=False), api.predict(run, "a/images", out="masks").folder
    scores = [api.evaluate(target, data=data) for target in (run, export) for data in "bc"]
    scores += [api.evaluate(masks, data="c"), api.evaluate(masks, data="b", regions="whole=1+2,core=1")]
    assert own > 0.8 and [each.scores["mean"]["dice"] for each in scores] == pytest.approx([own] * 6, abs=0.01)
    assert len({each.folder for each in scores}) == 6
    with pytest.raises(InputError, match="lies on the true"):
        api.evaluate("b/labels", data="a", regions="whole=1+2,core=2")
    with pytest.raises(InputError, match="core is 1 in the data but 2 in the bundle"):
        api.train(export, data="b", epochs=1)


def test_a_run_reads_its_own_column_again_and_takes_no_numbers_for_its_names(heard):
    table, small = write_table("scans"), {"steps_per_epoch": 2, "block_inplanes": [8, 8, 8, 8]}
    rows = [{"image": table.parent / row["image"], "CD4+": "none", "CD4-": row["kind"]} for row in read_rows(table)]
    run = api.train(data=save_rows(Path("t.csv"), rows), labels="CD4-", epochs=1, set=small, out="run")
    assert {row["truth"] for row in api.evaluate(run, data="t.csv").scores["cases"]} == {"plain", "spotted"}
    for at, row in enumerate(rows):
        Path(folder := f"numbered/{int(row['CD4-'] == 'plain')}").mkdir(parents=True, exist_ok=True)
        shutil.copy(row["image"], f"{folder}/{at}{''.join(row['image'].suffixes)}")
    with pytest.raises(InputError, match="has learnt names, and would read 0 for plain, 1 for spotted"):
        api.evaluate(run, data="numbered")
    with pytest.raises(InputError, match="has learnt names, and would read 0 for plain, 1 for spotted"):
        api.evaluate(run, data=save_rows(Path("n.csv"), [row | {"CD4-": at % 2} for at, row in enumerate(rows)]))
    save_rows(Path("t.csv"), rows[::-1])
    assert "keeps the cases and labels that it began with" in api.evaluate(run).scores["warnings"][-1]


def test_weights_that_have_seen_a_copy_of_the_validation_cases_are_warned_of(run, scans):
    shutil.copytree(scans.parent, "copy")
    tuned = api.train(
        run.record.bundle, data="copy/dataset.json", weights=run.model, split_seed=5, epochs=1, out="tuned"
    )
    assert any("starting weights were trained on" in finding.message for finding in tuned.split.findings)


def test_flipped_and_renamed_training_scans_are_warned_of(run, scans):
    for at, fields in enumerate(run.read("split.json")["train"][:2]):
        for key in ("image", "label"):
            save(
                f"turned/{key}s/x{at}.nii.gz", np.asarray(nib.load(fields[key]).dataobj)[::-1].swapaxes(0, 1), np.eye(4)
            )
    assert "trained on 2 cases among these" in api.evaluate(run, data="turned").scores["trained_on"][0]


def test_a_column_beside_the_scans_groups_a_runs_own_cases(nested):
    save_pairs("d", 8)
    save_rows(Path("d/notes.csv"), [{"scan": f"c{at}", "Ward": f"w{at // 4}"} for at in range(8)])
    run = api.train(nested, data="d", val_split=0.5, epochs=1, out="run")
    rows = api.evaluate(run, group_by="ward").scores["cases"]
    assert len(rows) == 4 and all(row["group"] == f"w{int(row['case'][1]) // 4}" for row in rows)


def test_a_follow_up_scan_of_a_patient_who_was_trained_on_is_warned_of(nested):
    for folder, visits in (("first", (0, 1)), ("later", (2,))):
        for at, (patient, visit) in enumerate((patient, visit) for patient in range(5) for visit in visits):
            for kind, array in zip(("images", "labels"), phantom(at + 20 * visit), strict=True):
                save(f"{folder}/{kind}/BraTS-GLI-0000{patient}-00{visit}.nii.gz", array)
    run = api.train(nested, data="first", epochs=1, out="run")
    assert "trained on 4 cases among these" in api.evaluate(run, data="later").scores["trained_on"][0]


def test_masks_that_only_have_numbers_are_not_read_in_two_ways():
    for number in range(6):
        image, mask = case("volumes", number)
        arrays = {f"d/p{number}/{name}": array for name, array in image.items()}
        arrays |= {f"d/p{number}/{name}_mask": mask == value for value, name in enumerate(("rim", "core"), 1)}
        arrays |= {f"{data}/p{number}/{name}": array for name, array in image.items() for data in ("plain", "one")}
        arrays |= {f"plain/p{number}/seg": mask, f"one/p{number}/core_mask": mask == 2}
        for name, array in arrays.items():
            save(f"{name}.nii.gz", array.astype(np.float32 if name.endswith(tuple(image)) else np.uint8))
    channels, labels, short = list(image), ["rim_mask.nii.gz", "core_mask.nii.gz"], {"epochs": 1, "workers": 0}
    runs = [
        api.train(data="d", images=channels[::way], labels=labels[::way], set={"steps_per_epoch": 25}, **short)
        for way in (1, -1)
    ]
    folders = [api.predict(run, "d", out=f"masks{at}").folder for at, run in enumerate(runs)]
    assert api.compare(*runs, data="d")["cases"] == 6
    with pytest.raises(InputError, match="would read 1 for core, 2 for rim in these masks"):
        api.evaluate(runs[1], data="plain", labels="seg.nii.gz")
    for sides, options in ((runs, {"force": True}), (folders, {"images": channels, "force": True})):
        with pytest.raises(InputError, match="take different values of the true masks for core"):
            api.compare(*sides, data="plain", labels="seg.nii.gz", **options)
    own = api.evaluate(runs[0], data="d").scores["classes"]["core"]["mean"]["dice"]
    scores = api.evaluate(folders[0], data="one", images=channels).scores
    assert scores["mean"]["dice"] == pytest.approx(own) and "The data has no rim" in scores["warnings"][-1]
    for file in Path("d").glob("*/rim_mask.nii.gz"):
        save(file, np.zeros_like(mask, np.uint8))
    scores = api.evaluate(folders[0], data="d", images=channels, labels=labels[::-1]).scores["classes"]
    assert scores["core"]["mean"]["dice"] == pytest.approx(own) and not scores["rim"]["mean"]["dice"]


def test_a_runs_masks_of_its_training_cases_are_warned_of_as_the_run_is(run, scans):
    api.predict(run, scans, out="masks")
    own, of_masks = (api.evaluate(each, data=scans, out="scores").scores["trained_on"] for each in (run, "masks"))
    assert of_masks == own and "trained on 8 cases" in own[0]
