"""Serve a task that `bt` does not know by the bundle's own configs, and keep any prediction from replacing a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from bundle_trainer.data.case import Case
from bundle_trainer.data.names import case_files
from bundle_trainer.errors import InputError
from bundle_trainer.files import durable_rename
from bundle_trainer.inference.opening import make_folder
from bundle_trainer.model import Model
from bundle_trainer.settings import flag

if TYPE_CHECKING:
    import torch

    from bundle_trainer.inference.own_inference import OwnInference


def refuse_for_unknown_task(models: Sequence[Model], asked: Mapping[str, object]) -> None:
    """Refuse the options that only `bt`'s own way can serve."""
    if len(models) > 1:
        raise InputError("`bt` does not know this task, so it cannot join the folds' outputs. Name one fold.")
    if given := [flag(name) for name, value in asked.items() if value]:
        raise InputError(f"`bt` does not know this task, so only the bundle's own config runs. Drop {given[0]}.")


def refuse_taken(cases: Sequence[Case], files: Sequence[Path], overwrite: bool) -> None:
    inputs = {file.resolve() for case in cases for file in case_files(case.fields)}
    if taken := [file for file in dict.fromkeys(files) if file.exists()]:
        if own := [file for file in taken if file.resolve() in inputs]:
            raise InputError(f"A prediction would replace your own file {own[0]}. Choose another --out.")
        if not overwrite:
            raise InputError(f"{taken[0]} exists already. Choose another --out, or pass --overwrite.")


def written_by(
    own: "OwnInference", cases: Sequence[Case], out: Path, overwrite: bool, device: "torch.device"
) -> list[Path]:
    """Return the files that the config has written. Only its run tells their names, so they first land aside."""
    make_folder(out)
    with TemporaryDirectory(".partial", ".", out) as scratch:
        own.run(cases, Path(scratch), device)
        files = {file: out / file.relative_to(scratch) for file in sorted(Path(scratch).rglob("*")) if file.is_file()}
        if not files:
            raise InputError("The bundle's inference config has run, but wrote no file. Give it a saver.")
        refuse_taken(cases, list(files.values()), overwrite)
        for file, place in files.items():
            make_folder(place.parent)
            durable_rename(file, place)
    return list(files.values())
