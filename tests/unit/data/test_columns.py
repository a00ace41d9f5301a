"""Findings and measurements, as tables hold them."""

from pathlib import Path

import pytest
from scan_files import touch

from bundle_trainer.data.columns import check_columns
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


def table(options=None, **columns):
    rows = [[f"i{number:02}.png", *cells] for number, cells in enumerate(zip(*columns.values(), strict=True))]
    touch(".", *(row[0] for row in rows))
    Path("t.csv").write_text("\n".join(",".join(map(str, row)) for row in [["image", *columns], *rows]))
    return Settings.gather(data="t.csv", labels=list(columns), **options or {})


def split_of(settings, outputs=()):
    data = Dataset(settings)
    return data.split(Expectations(labels=LabelSchema(data.label_kind()), columns=outputs), validate=False)


def labels_of(split):
    return [case.fields["label"] for case in split.train]


@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ({"grade": [0, 1, 2, 3, 4] * 6}, "classes"),
        ({"organ": list(range(15)) * 3}, "classes"),
        ({"stage": [10, 20, 30] * 8}, "classes"),
        ({"kind": ["cyst", "mass"] * 4}, "classes"),
        ({"age": list(range(1, 9)) * 4}, "measurements"),
        ({"score": [31, 45, 52, 58, 60, 67, 74, 88]}, "measurements"),
        ({"ratio": [0.5, 1, 2, 1]}, "measurements"),
        ({"a": [0, 1, "", 1], "b": ["yes", "No", "TRUE", -1]}, "findings"),
        ({"a": [0.5, 1.5], "b": [3, 4]}, "measurements"),
    ],
)
def test_labels_are_taken_for_what_they_plainly_are(columns, kind):
    assert Dataset(table(**columns)).label_kind() == kind


def test_the_task_settles_what_whole_numbers_are():
    assert labels_of(split_of(table({"task": "measurement"}, grade=[0, 1, 2]))) == [0.0, 1.0, 2.0]
    assert Dataset(table({"task": "classification"}, age=range(30, 60))).label_kind() == "classes"


def test_a_blank_or_ignored_cell_is_unknown_and_its_case_stays():
    split = split_of(table({"ignore_label": 9}, a=[1, "", 9, "1.0"], b=["no", " Yes", 0, "NaN"]))
    assert split.columns == ("a", "b")
    assert labels_of(split) == [[1, 0], [-1, 1], [-1, 0], [1, -1]]


def test_an_uncertain_finding_is_refused_until_its_meaning_is_told():
    cells = {"a": [1, -1, 0], "b": [0, 1, 1]}
    with pytest.raises(InputError, match=r"its a is '-1'.*--ignore-label -1"):
        split_of(table(**cells))
    assert labels_of(split_of(table({"label_map": "-1=1"}, **cells)))[1] == [1, 1]


def test_columns_follow_the_networks_outputs_by_name():
    settings = table(nodule=[1, 0], Effusion=[0, 1])
    assert labels_of(split_of(settings, outputs=("effusion", "nodule"))) == [[0, 1], [1, 0]]
    assert "They get nodule, Effusion" in split_of(settings, outputs=("x", "y")).findings[0].message


def test_a_code_among_measurements_is_named():
    split = split_of(table(age=[31, 45, 52, 58, 60, 67, 74, 88, 999, -1, 50, 55]))
    assert {finding.case for finding in check_columns(split) if finding.case} == {"i08", "i09"}


def test_a_column_is_not_taken_for_one_that_differs_only_in_punctuation():
    settings = table(**{"CD4+": [1, "", 0], "CD4-": [0, "", 1], "CD4 (all)": [1, 1, 1]})
    split = split_of(settings.replace(labels=("CD4-", "CD4+")), outputs=("cd4+", "cd4-"))
    assert labels_of(split) == [[1, 0], [-1, -1], [0, 1]] and not split.findings
    with pytest.raises(InputError, match="may mean"):
        split_of(settings.replace(labels="CD4"))


def test_a_renamed_column_leaves_the_others_matched_by_name():
    settings = table(edema=[1, 0], effusion=[0, 1])
    assert labels_of(split_of(settings, outputs=("effusion", "oedema"))) == [[0, 1], [1, 0]]
    assert not split_of(settings).findings
