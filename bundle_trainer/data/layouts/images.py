"""Find the images to predict for. Unlike cases to train on, they need no labels."""

import re
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.groups import name_apart
from bundle_trainer.data.layouts.recognise import read_source
from bundle_trainer.data.layouts.tree import find_scans
from bundle_trainer.data.names import SUFFIXES, new_case, scan_suffix, stem
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

_MODALITY = re.compile(r"(.+)_\d{4}")


def find_images(settings: Settings, channels: int) -> list[Case]:
    """Return a case for each file, each scan below a folder and each row of a list.

    For a network of several channels, files named as nnU-Net has them, `CASE_0000` and so on, form one case.
    """
    cases: list[Case] = []
    files: dict[tuple[Path, str], list[str]] = {}
    for path in dict.fromkeys(settings.data):
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files, folders of them, or a list of cases.")
        if path.is_dir():
            found = [entry.path for entry in find_scans(path) if not entry.segments]
            if not found:
                raise InputError(f"{path} holds no scans ({', '.join(SUFFIXES)}). Give the folder with the images.")
        elif scan_suffix(path) or is_dicom(path):
            found = [str(path)]
        else:
            cases += read_source(path, settings).cases
            continue
        for file in found:
            joined = _MODALITY.fullmatch(stem(file)) if channels > 1 and ".nii" in scan_suffix(file) else None
            files.setdefault((Path(file).parent, joined[1] if joined else Path(file).name), []).append(file)
    for parts in (sorted(set(parts)) for parts in files.values()):
        groups = [parts] if len(parts) == channels > 1 else parts
        cases += [new_case({"image": group}) for group in groups]
    if not cases:
        raise InputError("There is nothing to predict for. Name image files, or folders of them.")
    # A name becomes a path below `--out`, and must stay there.
    return name_apart([replace(case, name=case.name.strip(".") or "image") for case in cases])
