import csv
import json
import sys
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scan_files import touch

from bundle_trainer.data import limits
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.names import case_files
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

CLEAN = "image,label,id\nim/a.nii,gt/a.nii,007\nim/b.nii,gt/b.nii,010\n"


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Dataset(Settings(data=name, **{"val_split": 0} | options)).split()


def fields(name, content=None, **options):
    return [case.fields for case in read(name, content, **options).train]


def clean():
    here = Path.cwd()
    return [
        {"image": f"{here}/im/{n}.nii", "label": f"{here}/gt/{n}.nii", "id": i} for n, i in (("a", "007"), ("b", "010"))
    ]


def save_sheet(rows, name="t.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)
    return book


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Images, exported 1/2/2024, by the lab, for the study\n\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("image,label,id", " Image Path ,MASK, ID"),
        CLEAN.replace("image,label", "ct,ct_seg"),
        CLEAN.replace("/", "\\"),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_cases(text):
    assert fields("t.csv", text) == clean()


def test_excel_gives_the_clean_cases_and_whole_numbers_stay_whole():
    save_sheet([["My study"], [], *csv.reader(CLEAN.splitlines())])
    assert fields("t.xlsx") == clean()
    save_sheet([["image", "label", "patient"], ["a.png", 1, 12], ["b.png", 0, 13]])
    assert [(case["label"], case["patient"]) for case in fields("t.xlsx")] == [(1, "12"), (0, "13")]


@settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("ab#$@%é ,;\"'0=", min_size=1, max_size=8).map(str.strip).filter(bool), st.sampled_from(",;\t"))
def test_text_stays_text_in_json_and_tables(text, delimiter):
    case = {"image": f"{text}.nii", "note": text}
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([case, case.values()])
    wanted = [{"image": str(Path(f"{text}.nii").absolute()), "note": text}]
    assert fields("t.csv") == fields("t.json", json.dumps([case])) == wanted


def test_json_keeps_every_field_and_finds_files_from_its_own_folder():
    root = touch("set", "a.nii", "b.nii", "boxes.txt", "cat/x")
    case = {"image": ["a.nii", "./b.nii"], "label": "cat", "box": [[1, 2.5]], "more": {"file": "boxes.txt"}}
    (found,) = fields("set/l.json", json.dumps({"training": [case]}))
    assert found == case | {"image": [f"{root}/a.nii", f"{root}/b.nii"], "more": {"file": f"{root}/boxes.txt"}}
    assert [file.name for file in case_files(found)] == ["a.nii", "b.nii", "boxes.txt"]
    assert fields("set/l.json", '["a.nii"]') == [{"image": f"{root}/a.nii"}]


def test_class_names_get_one_number_on_both_sides():
    Path("val.csv").write_text("file,class\nc.png,dog\n")
    split = read("t.csv", "file,class\na.png,dog\nb.png,cat\n", val_split=None, val_data="val.csv")
    assert [case.fields["label"] for case in split.train + split.val] == [1, 0, 1]
    assert split.classes == {0: "cat", 1: "dog"}


def test_spellings_of_one_class_are_one_class_with_a_warning():
    split = read("t.csv", "file,class\na.png,dog\nb.png,Dog.\nc.png,dog\nd.png,ER+\ne.png,ER-\n")
    assert [case.fields["label"] for case in split.train] == [2, 2, 2, 0, 1]
    assert "'dog' and 'Dog.'" in split.findings[0].message


def test_classes_that_the_bundle_names_keep_its_numbers():
    Path("t.csv").write_text("file,class\na.png,Cat\nb.png,dog\n")
    split = Dataset(Settings(data="t.csv", val_split=0)).split(known={0: "dog", 1: "fox", 2: "cat"})
    assert [case.fields["label"] for case in split.train] == [2, 0]


def test_a_total_row_is_left_out_and_an_empty_fold_is_named():
    split = read("t.csv", "image,label,fold\na.png,0,0\nb.png,1,1E+00\nc.png,1,\nTotal,,1\n", val_split=None, fold=1)
    assert [case.name for case in split.train + split.val] == ["a", "c", "b"]
    assert [(one.severity, one.case) for one in split.findings] == [("warning", "t.csv row 5"), ("warning", "c")]


def test_a_label_that_names_a_mask_folder_is_a_path():
    root = touch(".", "image/1.dcm", "mask/RS.dcm")
    assert fields("t.csv", "image,label\nimage,mask\n") == [{"image": f"{root}/image", "label": f"{root}/mask"}]


def test_split_and_fold_columns_divide_the_cases():
    text = "image,split,Fold\na.png,train,0\nb.png,Validation,1\nc.png,test,1\n"
    split = read("t.csv", text, val_split=None)
    assert ([case.name for case in split.train], [case.name for case in split.val]) == (["a"], ["b"])
    assert read("t.csv", val_split=None, fold=0).val[0].name == "a"


def test_options_settle_which_columns_count():
    text = "T1,T2,first seg,second seg\n1.nii,2.nii,x.nii,y.nii\n"
    with pytest.raises(InputError, match=r"t1, t2.*--images"):
        read("t.csv", text)
    with pytest.raises(InputError, match=r"first_seg or second_seg.*--labels"):
        read("t.csv", images=["t1"])
    (case,) = fields("t.csv", images=["T2", "t1"], labels="second seg")
    assert [Path(file).name for file in (*case["image"], case["label"])] == ["2.nii", "1.nii", "y.nii"]


def test_a_row_without_an_image_is_an_error_with_its_number():
    (finding,) = read("t.csv", "Title\n\n" + CLEAN + ",gt/c.nii,3\n").findings
    assert (finding.severity, finding.case) == ("error", "t.csv row 6")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", '[{"image": "a.nii"},]', "line 1, column"),
        ("t.json", '{"cases": 1}', "lists no cases. Its keys are: cases"),
        ("t.json", '[{"image": "a.nii", "image": "b.nii"}]', "'image' twice"),
        ("t.json", "[3]", "entry 1 is 3"),
        ("t.json", '[{"image": "a.nii", "fold": "x"}]', "the fold is 'x'"),
        ("t.json", "[" * 100_000, "nested more than 16"),
        ("t.json", '[{"image": "a.nii", "x": ' + "[" * 20 + "]" * 20 + "}]", "nested more than 16"),
        ("t.csv", "image\né.nii".encode("cp1252"), "CSV UTF-8"),
        ("t.csv", "a.nii,b.nii\n", "no header"),
        ("t.csv", "image,label\n", "no cases"),
        ("t.csv", "image,label\na,1.nii,b.nii\n", "row 2 has 3 cells"),
        ("t.csv", 'image,label,note\na.nii,b.nii,"open\nc.nii,d.nii,x\n', "row 2 is not valid CSV"),
        ("t.csv", "image,label,Label\na.nii,1,2\n", "two columns"),
        ("t.csv", 'image,label\na.nii,"1,5"\n', "row 2: the label '1,5'"),
        ("t.csv", "image,label\na.nii,0\nb.nii,1\nc.nii,l\n", "row 4: the label is 'l', but others are numbers"),
        ("t.xlsx", "image,label\n", "not a readable .xlsx"),
        ("t.docx", "x", "no list of cases"),
        ("absent.json", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_faulty_list_is_explained(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_lists_past_the_limits_are_refused(monkeypatch):
    with Path("big.json").open("wb") as file:
        file.truncate(limits.LIST_BYTES + 1)
    with pytest.raises(InputError, match="may have 256 MiB"):
        read("big.json")
    book = save_sheet([["image"], ["a.nii"]])
    book.active["XFD1048576"] = "far"
    book.save("t.xlsx")
    with pytest.raises(InputError, match="1,048,576 rows by 16,384 columns"):
        read("t.xlsx")
    monkeypatch.setattr(limits, "CASES", 1)
    for name, content in (("t.csv", CLEAN), ("t.json", '["a.nii", "b.nii"]')):
        with pytest.raises(InputError, match="the limit is 1"):
            read(name, content)


def test_a_missing_extra_is_answered_with_its_install_command(monkeypatch):
    save_sheet([["image"], ["a.nii"]])
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"pip install 'bundle_trainer\[excel\]'"):
        read("t.xlsx")


def test_the_lists_of_other_tools_are_read(real_data):
    btcv = read(real_data / "formats/auto3dseg/btcv", val_split=None, fold=4)
    assert (len(btcv.train), len(btcv.val), btcv.classes[6]) == (24, 6, "liver")
    assert len(read(real_data / "formats/decathlon/Task05_Prostate").train) == 32


def test_a_side_that_is_not_known_is_not_trained_on_in_silence():
    with pytest.raises(InputError, match="row 3: its split is 'later'"):
        read("cases.csv", "image,label,split\nim/a.nii,gt/a.nii,train\nim/b.nii,gt/b.nii,later\n")


def test_a_list_of_ids_beside_the_folders_is_no_list_of_cases():
    for name in ("images/a.nii", "labels/a.nii"):
        Path("data", name).parent.mkdir(parents=True)
        Path("data", name).touch()
    Path("data/split.json").write_text('{"train": ["a"], "val": ["b"]}')
    assert [Path(case["label"]).name for case in fields("data")] == ["a.nii"]
