"""Which slices make one volume, and how far apart they lie."""

import hashlib
import itertools
import uuid
from collections import Counter

import pytest
from naming_schemes import SCHEMES, patients_of

from bundle_trainer.data.case import Case
from bundle_trainer.data.stacking import patients_by_image, slice_indices
from bundle_trainer.errors import InputError


def case(name, patient="P", **cells):
    return Case(name, {"image": f"/images/{name}.png", **cells}, patient)


def sizes(cases):
    return sorted(Counter(patients_by_image(cases).values()).values())


def indices(cases):
    return slice_indices(cases, patients_by_image(cases))


TWO_SCANS = list(itertools.product(range(3), range(2), range(4)))


@pytest.mark.parametrize("title", ["series_id", "StudyDate", "anything"])
def test_the_column_that_ends_repeated_slice_numbers_parts_a_patients_scans(title):
    cases = [
        case(f"im{at:04}", f"P{p}", slice=k, row_id=at, has_tumour=int(k > s), **{title: f"S{p}{s}"})
        for at, (p, s, k) in enumerate(TWO_SCANS)
    ]
    assert list(patients_by_image(cases).values()) == [f"P{p} S{p}{s}" for p, s, _ in TWO_SCANS]


@pytest.mark.parametrize(
    "form",
    [
        "P{p}_scan{s}_slice{k}",
        "P{p}_scan{s}_{k}",
        "P{p}/study{s}/P{p}_{s}_{k}",
        "training0{p}_0{s}_slice{k}",
        "LIDC-000{p}_nodule-{s}_slice-{k}",
        "P{p}_slice{k}_echo{s}",
        "P{p}_3fa9c0e{s}_slice{k}",
    ],
)
def test_so_does_the_part_of_a_name(form):
    assert sizes([case(form.format(p=p, s=s, k=k), f"P{p}") for p, s, k in TWO_SCANS]) == [4] * 6


def test_scans_may_differ_in_two_columns_in_length_and_in_where_they_start():
    both = itertools.product("ab", "cd", range(3))
    assert sizes([case(f"{a}{b}{k}", slice=k, study=a, contrast=b) for a, b, k in both]) == [3] * 4
    spans = {("P", 1): range(40, 46), ("P", 2): range(43, 50), ("Q", 1): range(3), ("Q", 2): range(9, 13)}
    assert sizes([case(f"{p}{n}_{k}", p, z=k, nodule=n) for (p, n), span in spans.items() for k in span]) == [
        3,
        4,
        6,
        7,
    ]


@pytest.mark.parametrize("form", ["P_x{0}_y{1}", "P_{0}_{1}", "P_slice{1}_patch{0}", "P_slice{1}_{0}", "P_s{1}_t{0}"])
def test_tiles_and_contrasts_are_no_scans(form):
    cases = [case(form.format(a, b)) for a in range(2) for b in range(6)]
    assert sizes(cases) == [12] and indices(cases) == {}


def test_a_repeated_number_that_nothing_explains_is_refused():
    with pytest.raises(InputError, match="im0 and im4 are both slice 0 of P"):
        indices([case(f"im{at}", slice=at % 4) for at in range(8)])
    with pytest.raises(InputError, match="im3 and im4 are both slice 3 of P"):
        indices([case(f"im{at}", slice=k, has_tumour=int(at > 3)) for at, k in enumerate([0, 1, 2, 3, 3, 5, 6, 7])])


def test_hashes_name_no_occasion():
    digests = [hashlib.sha256(str(at).encode()).hexdigest() for at in range(400)]
    for names in (digests, [each[:12] for each in digests], [str(uuid.UUID(each[:32])) for each in digests]):
        assert sizes([case(name, f"P{at // 40}") for at, name in enumerate(names)]) == [40] * 10


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_public_naming_is_refused(scheme):
    cases = [case(path, str(patient)) for path, patient in patients_of(scheme, 40).items()]
    assert all(own == sorted(set(own)) for own in indices(cases).values())


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([0, 1, 2, 10, 11], [0, 1, 2, 10, 11]),
        ([-7.5, -5, -2.5, 5], [0, 1, 2, 5]),
        ([5, 10, 15], [0, 1, 2]),
        ([48, 59, 68, 79], None),
        ([1, 20, 21, 40, 60, 80], None),
        ([1, 2, 3, 100_000], None),
    ],
)
def test_gaps_in_an_even_numbering_are_kept(numbers, expected):
    assert indices([case(f"im{at}", z=number) for at, number in enumerate(numbers)]).get("P") == expected


def test_a_number_in_a_name_counts_slices_only_where_it_says_so():
    assert indices([case(f"P_slice{k}") for k in (1, 2, 5)]) == {"P": [0, 1, 4]}
    assert indices([case(f"P-IM-0001-{k:04}") for k in (1, 2, 5)]) == {}
