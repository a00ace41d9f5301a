"""Batch slices by patient."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Sampler

from bundle_trainer.data.groups import slice_order, with_patients
from bundle_trainer.data.names import main_path


class PatientSampler(Sampler[list[int]]):
    """A loader's `batch_sampler` that gives a batch for each patient, with the slices in the order of their names.

    `group_by` is a field or a regex, as for `--group-by`. `shuffle` changes the order of the patients only.
    """

    def __init__(self, dataset: Any, group_by: str | None = None, shuffle: bool = False) -> None:
        cases, self.shuffle = with_patients(getattr(dataset, "data", dataset), group_by), shuffle
        batches = defaultdict(list)
        for index in sorted(range(len(cases)), key=lambda at: slice_order(main_path(cases[at].fields) or "")):
            batches[str(cases[index].group)].append(index)
        self.patients = dict(batches)

    def __len__(self) -> int:
        return len(self.patients)

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(self.patients.values())
        order = torch.randperm(len(batches)).tolist() if self.shuffle else range(len(batches))
        return (list(batches[place]) for place in order)
