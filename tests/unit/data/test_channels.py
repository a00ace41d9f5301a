import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bundle_trainer.data.channels.naming import Channels, declared_channels, name_channels
from bundle_trainer.data.channels.ordering import check_training_order
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

PATIENTS = ("smith1", "jones2", "brown3")
# A scan is filled with the number of what it holds.
HELD = {"t2": 1, "flair": 2, "t1": 3, "mask": 0}
T2_FLAIR = Channels(2, (("t2", "flair"),))
BRATS = {"0": "T1c", "1": "T1", "2": "T2", "3": "FLAIR"}


def write(root, **templates):
    for held, template in templates.items():
        for patient in PATIENTS:
            path = Path(root, template.format(p=patient) + ".nii.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(np.full((2, 2, 2), HELD[held], np.uint8), np.eye(4)), path)
    return Path(root)


def folders(root):
    write(root, t2="{p}/t2", flair="{p}/flair", t1="{p}/t1", mask="{p}/seg")
    return {"data": root, "images": ["*/t2.nii.gz", "*/flair.nii.gz"]}


def suffixes(root):
    write(root, t2="{p}_T2w", flair="{p}_t2_flair", t1="{p}_T1w", mask="{p}_t2_mask")
    return {"data": root, "images": ["*_T2w.nii.gz", "*_t2_flair.nii.gz"], "labels": "*_t2_mask.nii.gz"}


def parallel(root):
    write(root, t2="t2/{p}", flair="flair/{p}", t1="t1/{p}", mask="labels/{p}")
    return {"data": root, "images": ["t2", "flair"]}


def words(root):
    write(root, t2="images/t2_{p}", flair="images/flair_{p}", mask="labels/{p}")
    return {"data": root, "images": ["t2", "flair"]}


def table(root):
    write(root, t2="{p}_b", flair="{p}_a", mask="{p}_m")
    rows = [f"{p}_a.nii.gz,{p}_m.nii.gz,{p}_b.nii.gz" for p in PATIENTS]
    Path(root, "cases.csv").write_text("\n".join(["FLAIR,label,T2", *rows]))
    return {"data": f"{root}/cases.csv", "images": ["t2", "flair"]}


def listing(root, order=("t2", "flair")):
    write(root, t2="{p}_t2", flair="{p}_flair", mask="{p}_seg")
    cases = [{"image": [f"{p}_{name}.nii.gz" for name in order], "label": f"{p}_seg.nii.gz"} for p in PATIENTS]
    Path(root, "cases.json").write_text(json.dumps(cases))
    return {"data": f"{root}/cases.json"}


def nnunet(root, order=("t2", "flair")):
    write(root, mask="labelsTr/{p}", **{name: f"imagesTr/{{p}}_000{place}" for place, name in enumerate(order)})
    Path(root, "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate(map(str.upper, order)))}))
    return {"data": root}


def swapped_listing(root):
    return listing(root, ("flair", "t2"))


def swapped_nnunet(root):
    return nnunet(root, ("flair", "t2"))


def held(cases):
    return [[int(nib.load(file).dataobj[0, 0, 0]) for file in np.ravel(case.fields["image"])] for case in cases]


def trained(**options):
    settings = Settings.gather(**options)
    cases = Dataset(settings).split(validate=False).train
    channels = Channels(len(held(cases)[0]), name_channels(cases, settings.images), settings.images, settings.labels)
    return cases, channels


def to_score(data, channels, **options):
    return Dataset(Settings.gather(data=data, **options), channels=channels).split(validate=False)


def to_predict(data, channels, **options):
    return find_images(Settings.gather(data=data, **options), channels)


def said(found, severity):
    return "\n".join(finding.message for finding in found.findings if finding.severity == severity)


@pytest.mark.parametrize("training", [folders, suffixes, parallel, words, table, listing, nnunet])
def test_channels_keep_their_order_from_any_layout_to_any_other(training):
    cases, channels = trained(**training("train"))
    assert held(cases) == [[1, 2]] * 3
    assert not any(patient[:-1] in str(channels.namings) for patient in PATIENTS)
    for layout in (folders, suffixes, parallel, words, table, swapped_listing, swapped_nnunet):
        options = layout(layout.__name__)
        split = to_score(options["data"], channels, labels=options.get("labels"))
        assert (held(split.train), split.findings) == ([[1, 2]] * 3, ()), layout
        assert all(sum(p in str(case.fields) for p in PATIENTS) == 1 for case in split.train)
        images = to_predict(options["data"], channels)
        assert (held(images.cases), said(images, "error")) == ([[1, 2]] * 3, ""), layout
        assert sorted(case.name for case in images.cases) == sorted(PATIENTS), layout


@pytest.mark.parametrize("names", [("a", "b"), ("1", "2"), ("phase1", "phase2"), ("t1", "t1_ce"), ("", "contrast")])
def test_any_names_that_tell_the_files_apart_will_do(names):
    first, second = (f"{{p}}/{{p}}_{name}".rstrip("_") for name in names)
    write("data", t2=second, flair=first, mask="{p}/{p}_seg")
    rows = [{"image": [each.format(p=p) + ".nii.gz" for each in (second, first)]} for p in PATIENTS]
    Path("data/cases.json").write_text(json.dumps(rows))
    _, channels = trained(data="data/cases.json")
    Path("data/cases.json").unlink()
    assert held(to_score("data", channels).train) == held(to_predict("data", channels).cases) == [[1, 2]] * 3


def test_a_folder_read_by_the_alphabet_names_its_channels_too():
    cases, channels = trained(data=write("train", t2="{p}/t2", flair="{p}/flair", mask="{p}/seg"))
    assert held(cases) == held(to_score(listing("new")["data"], channels).train) == [[2, 1]] * 3


@pytest.mark.parametrize("given", [["new/smith1"], [f"new/smith1/{name}.nii.gz" for name in ("flair", "seg", "t2")]])
def test_a_patients_folder_or_its_files_make_one_case_without_the_mask(given):
    for channels in (T2_FLAIR, trained(**folders("new"))[1]):
        found = to_predict(given, channels)
        assert (held(found.cases), found.cases[0].name) == ([[1, 2]], "smith1")


def test_other_modalities_are_left_out_with_a_word():
    folders("new")
    assert "3 scans that the model takes for none of its channels" in said(to_predict("new", T2_FLAIR), "warning")


def test_a_model_of_one_modality_gets_that_one():
    _, channels = trained(**folders("train") | {"images": ["*/flair.nii.gz"]})
    suffixes("new")
    for data in ("train", "new"):
        assert held(to_predict(data, channels).cases) == [[2]] * 3
    assert held(to_score("train", channels).train) == held(to_score(table("t")["data"], channels).train) == [[2]] * 3
    assert "By name it has t1, but the model takes flair" in said(
        to_predict("new/smith1_T1w.nii.gz", channels), "warning"
    )


def test_a_missing_channel_is_named_and_costs_no_other_case():
    for channels in (T2_FLAIR, trained(**folders("train"))[1]):
        folders("new")
        Path("new/jones2/flair.nii.gz").unlink()
        images = to_predict("new", channels)
        assert [case.name for case in images.cases] == ["brown3", "smith1"]
        for found in (images, to_score("new", channels)):
            assert "jones2/t2.nii.gz, but no flair. The model takes 2 channels (t2, flair)" in said(found, "error")


def test_another_modality_does_not_stand_in_for_a_missing_one():
    assert "no flair" in said(to_score(nnunet("new", ("t2", "t1"))["data"], T2_FLAIR), "error")
    Path("list.json").write_text(json.dumps([{"image": ["a_t2.nii", "a_t1.nii"]}]))
    assert "no flair" in said(to_predict("list.json", T2_FLAIR), "error")
    Path("list.csv").write_text("t2,t1\na.nii,b.nii")
    with pytest.raises(InputError, match=r"under t2, t1, but the model takes 2 channels \(t2, flair\)"):
        to_predict("list.csv", T2_FLAIR)


def test_names_that_tell_nothing_need_images():
    write("new", t2="{p}/y", flair="{p}/x", mask="{p}/seg")
    assert "do not tell which channel each file is" in said(to_score("new", T2_FLAIR), "error")
    for images in (["*/y.nii.gz", "*/x.nii.gz"], ["y.nii.gz", "x.nii.gz"], ["y", "x"]):
        assert held(to_score("new", T2_FLAIR, images=images).train) == [[1, 2]] * 3
        assert held(to_predict("new/smith1", T2_FLAIR, images=images).cases) == [[1, 2]]


def test_an_order_that_is_assumed_is_told_and_a_wrong_one_refused():
    write("new", t2="{p}_0000", flair="{p}_0001")
    assert "so they are taken as t2, flair" in said(to_predict("new", T2_FLAIR), "warning")
    folders("named")
    forced = to_predict("named", T2_FLAIR, images=["flair", "t2"])
    assert not forced.cases and "By name it has flair, t2, but the model takes t2, flair" in said(forced, "error")


def test_files_that_share_only_a_folder_are_joined_with_a_word():
    write("new", t2="{p}/301_ax_t2", flair="{p}/502_flair")
    found = to_predict("new", T2_FLAIR)
    assert held(found.cases) == [[1, 2]] * 3
    assert sorted(case.name for case in found.cases) == sorted(PATIENTS)
    assert "as t2, flair of one case: they share a folder, though not a name" in said(found, "warning")


def test_a_bundles_channel_names_order_files_and_warn_of_training_in_another_order():
    names = declared_channels({"network_data_format": {"inputs": {"image": {"channel_def": BRATS}}}})
    write("new", t2="{p}/{p}_t2", flair="{p}/{p}_flair", t1="{p}/{p}_t1", mask="{p}/{p}_seg")
    write("new", mask="{p}/{p}_t1ce")
    found = to_predict("new", Channels(4, (names,))).cases
    assert held(found) == [[0, 3, 1, 2]] * 3
    assert not list(check_training_order(found, (), names))
    (warning,) = check_training_order(trained(data="new")[0], (), names)
    assert "are flair, t1, t1ce, t2, but the bundle's metadata has T1c, T1, T2, FLAIR" in warning.message


def test_files_that_only_have_numbers_take_the_bundles_names_with_a_word():
    write("data", t2="images/{p}_0000", flair="images/{p}_0001", mask="labels/{p}")
    (warning,) = check_training_order(trained(data="data")[0], (), ("T1", "T2"))
    assert "taken as the bundle's: T1, T2" in warning.message


@pytest.mark.parametrize("spelling", ["T1+C", "t1_contrast", "T1w-Gd", "T1ce"])
def test_a_scan_with_contrast_is_told_from_the_plain_one(spelling):
    write("new", t1="{p}/{p}_T1", t2="{p}/{p}_" + spelling)
    assert held(to_predict("new", Channels(2, (("t1c", "t1"),))).cases) == [[1, 3]] * 3


def test_a_model_of_one_modality_takes_only_that_from_a_patients_folder():
    write("new", t2="{p}/t2", flair="{p}/flair")
    found = to_predict("new", Channels(1, (("flair",),)))
    assert held(found.cases) == [[2]] * 3
    assert "Left out: 3 scans" in said(found, "warning")


def test_a_list_whose_cases_differ_in_order_is_noticed():
    file = Path(listing("data")["data"])
    cases = json.loads(file.read_text())
    cases[1]["image"].reverse()
    file.write_text(json.dumps(cases))
    assert [finding.case for finding in check_training_order(trained(data=file)[0], (), ())] == ["jones2"]


def test_one_case_gives_no_channel_its_patients_name():
    Path("one.json").write_text(json.dumps([{"image": ["smith_t2.nii", "flair.nii"]}]))
    cases = Dataset(Settings.gather(data="one.json")).split(validate=False).train
    assert name_channels(cases, ()) == (("t2", "flair"),)


def test_bare_numbers_are_refused_where_training_took_them_in_another_order_by_their_names():
    write("new", t2="{p}_0000", flair="{p}_0001")
    model = Channels(2, (("flair", "t2"), ("0001", "0000")))
    found = to_predict("new", model)
    assert not found.cases and "numbered in another order" in said(found, "error")
    assert held(to_predict("new", model, images=["*_0001*", "*_0000*"]).cases) == [[2, 1]] * 3
