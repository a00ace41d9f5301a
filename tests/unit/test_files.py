from pathlib import Path

import pytest

from bundle_trainer.errors import InputError
from bundle_trainer.files import staged_folder


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_whose_writing_fails_leaves_nothing(tmp_path, exists):
    folder = tmp_path / "new"
    if exists:
        folder.mkdir()
    with pytest.raises(KeyboardInterrupt), staged_folder(folder) as staging:
        (staging / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == ([folder] if exists else [])


def test_a_folder_that_is_made_removes_its_own_abandoned_stagings_and_no_others(tmp_path):
    folder, other = (tmp_path / f"[{'long' * 20}]{end}" for end in "ab")
    abandoned, elsewhere = staged_folder(folder), staged_folder(other)
    abandoned.__enter__()
    with elsewhere as staging:
        with staged_folder(folder):
            pass
        assert set(tmp_path.iterdir()) == {folder, staging}


def test_the_current_folder_is_filled_and_not_replaced(tmp_path):
    before = tmp_path.stat().st_ino
    with staged_folder(Path()) as staging:
        (staging / "a").touch()
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]
    assert tmp_path.stat().st_ino == before


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_commands_that_make_one_folder_only_one_does(tmp_path, exists):
    folder, refused = tmp_path / "new", []
    if exists:
        folder.mkdir()

    def make(name, meanwhile):
        try:
            with staged_folder(folder) as staging:
                (staging / name).touch()
                meanwhile()
        except InputError:
            refused.append(name)

    make("first", lambda: make("second", lambda: None))
    assert len(refused) == 1
    assert {path.name for path in folder.iterdir()} == {"first", "second"} - set(refused)
