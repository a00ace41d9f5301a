"""Recognise what a `--data` path is, and read it."""

from pathlib import Path

from bundle_trainer.data.case import Listing
from bundle_trainer.data.datalist import read_datalist
from bundle_trainer.settings import Settings


def read_source(path: Path, settings: Settings) -> Listing:
    return read_datalist(path / "dataset.json" if path.is_dir() else path)
