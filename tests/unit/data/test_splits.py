import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bundle_trainer.data.case import Case
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.splits import hold_out, take_fold
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
grouped_cases = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=2, max_size=40).map(
    lambda rows: [Case(f"c{n}", {"label": label}, f"p{group}") for n, (group, label) in enumerate(rows)]
)


def listed(count, start=0, **fields):
    return [
        {"image": f"c{n}.nii", "label": f"m{n}.nii"} | {key: make(n) for key, make in fields.items()}
        for n in range(start, start + count)
    ]


def split_of(content, validate=True, **options):
    Path("list.json").write_text(json.dumps(content))
    return Dataset(Settings(data="list.json", **options)).split(validate=validate)


def names(cases):
    return {case.name for case in cases}


def groups(cases):
    return {case.group for case in cases}


@seeded
@given(
    grouped_cases.filter(lambda cases: len(groups(cases)) > 1), st.floats(0.01, 0.99), st.integers(0, 99), st.randoms()
)
def test_a_split_loses_no_case_parts_no_group_and_ignores_listing_order(cases, share, seed, random):
    train, val = hold_out(cases, share, seed)
    assert train and val
    assert sorted(case.name for case in train + val) == sorted(names(cases))
    assert groups(train).isdisjoint(groups(val))
    assert hold_out(random.sample(cases, len(cases)), share, seed) == (train, val)


@seeded
@given(grouped_cases.filter(lambda cases: len(groups(cases)) > 3), st.integers(2, 4), st.integers(0, 99))
def test_folds_validate_each_case_once(cases, folds, seed):
    sides = [take_fold(cases, fold, folds, seed) for fold in range(folds)]
    assert sorted(case.name for _, val in sides for case in val) == sorted(names(cases))
    for train, val in sides:
        assert train and val and len(train + val) == len(cases)
        assert groups(train).isdisjoint(groups(val))


@pytest.mark.parametrize("seed", range(5))
def test_classes_keep_their_proportions_and_a_rare_one_reaches_both_sides(seed):
    content = listed(100, label=lambda n: 0 if n < 78 else 1 if n < 98 else 2)
    val = Counter(case.fields["label"] for case in split_of(content, seed=seed).val)
    assert val == {0: 15, 1: 4, 2: 1}
    val = Counter(case.fields["label"] for case in split_of(content, seed=seed, folds=2, fold=1).val)
    assert val == {0: 39, 1: 10, 2: 1}


def test_the_seed_decides_the_split():
    first, again, other = (names(split_of(listed(30), seed=seed).val) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == 6


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, (7, 3)),
        ({"val_split": 0.5}, (5, 5)),
        ({"val_split": 0}, (10, 0)),
        ({"val_split": "bundle"}, (10, 0)),
        ({"validate": False}, (10, 0)),
        ({"limit": 2}, (2, 1)),
    ],
)
def test_the_lists_own_validation_stands_unless_a_share_is_given(options, sizes):
    split = split_of({"training": listed(7), "validation": listed(3, 7), "test": ["t.nii"]}, **options)
    assert (len(split.train), len(split.val)) == sizes


def test_val_data_validates_with_or_without_data():
    Path("val.json").write_text(json.dumps(listed(2, 50)))
    split = split_of(listed(4), val_data="val.json")
    assert (len(split.train), names(split.val)) == (4, {"c50", "c51"})
    assert Dataset(Settings(val_data="val.json")).split().val == split.val


def test_folds_that_a_list_carries_are_used():
    content = listed(9, fold=lambda n: n % 3)
    assert names(split_of(content, fold=1).val) == names(split_of(content, fold=1, folds=3).val) == {"c1", "c4", "c7"}
    assert "divided anew" in split_of(content, fold=1, folds=2).findings[0].message
    with pytest.raises(InputError, match="folds are 0, 1, 2"):
        split_of(content, fold=3)
    with pytest.raises(InputError, match="Add --folds"):
        split_of(listed(9), fold=0)


def test_sections_per_fold_are_folds():
    a, b = listed(2), listed(2, 2)
    content = {"train_fold0": a, "validation_fold0": b, "train_fold1": b, "validation_fold1": a}
    split = split_of(content, fold=1)
    assert (names(split.train), names(split.val)) == ({"c2", "c3"}, {"c0", "c1"})
    assert len(split_of(content, val_split=0).train) == 4


@pytest.mark.parametrize(
    ("field", "group_by"), [("Patient ID", None), ("subject", None), ("site", "site"), ("site", r"^(p\d)_")]
)
def test_a_patient_stays_on_one_side(field, group_by):
    content = listed(20, image=lambda n: f"p{n % 5}_{n}.nii", **{field: lambda n: f"p{n % 5}"})
    split = split_of(content, group_by=group_by)
    assert len(split.val) == 4
    assert len({case.fields[field] for case in split.val}) == 1


def test_a_given_split_that_parts_a_patient_is_reported():
    content = {"training": listed(2, patient=str), "validation": listed(1, 5, patient=lambda n: "1")}
    (finding,) = split_of(content, group_by="patient").findings
    assert (finding.severity, finding.case) == ("error", "c5")
    assert "c1" in finding.message


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (listed(1), {}, "1 case cannot be split"),
        (listed(4, patient=lambda n: "a"), {}, "4 cases in 1 group cannot be split"),
        (listed(2), {"folds": 3}, "cannot fill 3 folds"),
        (listed(4), {"group_by": "patinet"}, "does not match c0.nii. The fields are: image, label"),
        (listed(4), {"group_by": "c"}, "--group-by c is no field. The fields are"),
        (listed(4), {"group_by": "("}, "nor a valid regex"),
    ],
)
def test_an_impossible_split_is_explained(content, options, message):
    with pytest.raises(InputError, match=message):
        split_of(content, **options)


def test_hippocampus_splits_208_to_52(real_data):
    split = Dataset(Settings(data=real_data / "hippocampus")).split()
    assert (len(split.train), len(split.val)) == (208, 52)
    assert split.classes == {0: "background", 1: "Anterior", 2: "Posterior"}
