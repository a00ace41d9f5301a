import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from slice_files import SPACING, write_slices

from bundle_trainer import api
from bundle_trainer.data.layouts.parallel import read_parallel
from bundle_trainer.data.names import new_case
from bundle_trainer.data.spacing import with_spacing
from bundle_trainer.errors import InputError

FOLDERS = {"image": "img", "label": "gt"}


@pytest.fixture
def root(tmp_path):
    root = write_slices(tmp_path / "train", patients=2)
    (root / "spacing.csv").unlink()
    return root


def pickled(make, protocol):
    return pickle.dumps({f"p{at}_{number}": make([2, 0.5, 3]) for at in (0, 1) for number in (1, 2, 10)}, protocol)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("spacing.json", json.dumps({"p0": [2, 0.5, 3], "p1": [2, 0.5, 3], "p": [9, 9, 9]}).encode("utf-8-sig")),
        (
            "spacing.csv",
            "Sizes, in mm\r\n\r\nZ;Patient;Y (mm);X (mm)\r\n3;p0;2;0,5\r\n3;p1;2;0,5\r\n".encode("utf-8-sig"),
        ),
        ("spacing.csv", b"name,row,column,thickness\np0,2,.5,3\np1,2,.5,3"),
        ("../spacing.pkl", pickled(tuple, 0)),
        *[("spacing.pkl", pickled(lambda sizes: tuple(map(np.float32, sizes)), protocol)) for protocol in (2, 4)],
        *[("spacing.pkl", pickled(lambda sizes: np.array(sizes, ">f8"), protocol)) for protocol in (2, 4, 5)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_spacing(root, name, content):
    (root / name).write_bytes(content)
    assert [case["spacing"] for case in read_parallel(root, FOLDERS)] == [list(SPACING)] * 6


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("spacing.pkl", pickle.dumps({"p0": Trap()}), "mkdir, which could run code"),
        ("spacing.pkl", pickle.dumps({"p0": np.array([Trap()])}), "values of type object"),
        ("spacing.pkl", pickled(tuple, 4)[:-9], "not a pickle of plain numbers"),
        ("spacing.json", b'{"p0": [1, 1]}', "no spacing for p1_1.png"),
        ("spacing.json", b'{"p0": [1, 0]}', "2 or 3 sizes above 0"),
        ("spacing.json", b'{"p0": [1, 1], "p1": [1, 1, 1]}', "Make them alike"),
        ("spacing.csv", b"p0,1,1\n", "no header"),
        ("spacing.csv", b"name,x,y\np0,1,1\np0,1,2\n", "two different spacings"),
        ("spacing.csv", b"name,x,y\np0,1,\n", "row 2"),
        ("spacing.csv", b"name,x,y\np0,1,5,1,5\n", "row 2 has more cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named_and_nothing_in_it_runs(root, name, content, message):
    (root / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_parallel(root, FOLDERS)
    assert not Path("ran").exists()


def test_volumes_in_arrays_keep_their_order_of_axes(tmp_path):
    for folder in FOLDERS.values():
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "a.npy", np.zeros((2, 3, 4)))
    (tmp_path / "sizes.json").write_text('{"a.npy": [1, 2, 3]}')
    assert read_parallel(tmp_path, FOLDERS, "sizes.json")[0]["spacing"] == [1, 2, 3]


def test_data_finds_further_folders_and_the_spacing(tmp_path):
    root = write_slices(tmp_path / "d", patients=2)
    check = api.check(data=root)
    assert not check.errors
    expected = read_parallel(root, FOLDERS | {"scribbles": "scribbles"})
    assert sorted(check.to_json()["cases"], key=str) == sorted(expected, key=str)
    (root / "scribbles" / "p1_2.png").unlink()
    assert api.check(data=root).errors
    with pytest.raises(InputError, match=r"scribbles has no file named like .*p1_2\.png"):
        read_parallel(root, FOLDERS | {"weak": "scribbles"})


def test_another_folder_can_be_the_label(tmp_path):
    (case, *_) = api.check(data=write_slices(tmp_path / "d", patients=2), labels="scribbles").to_json()["cases"]
    assert [Path(case[key]).parent.name for key in ("image", "label", "gt")] == ["img", "scribbles", "gt"]


def test_cases_with_and_without_a_spacing_do_not_mix(root, tmp_path):
    errors = api.check(data=[root, write_slices(tmp_path / "other", slices=(5,))]).errors
    assert "Its spacing has no sizes" in errors[0].message


def test_a_slice_that_is_named_like_another_patient_gets_its_own_patients_spacing(tmp_path):
    for patient in ("001", "002"):
        (tmp_path / patient / "img").mkdir(parents=True)
    (tmp_path / "spacing.json").write_text('{"001": [1, 1], "002": [2, 2]}')
    (case,) = with_spacing([new_case({"image": str(tmp_path / "001" / "img" / "002.png")})], tmp_path)
    assert case.fields["spacing"] == [1, 1]
