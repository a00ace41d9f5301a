"""However patients are named, and wherever in the name, none is on both sides unasked."""

import random
import shlex
import string
from collections import Counter
from pathlib import Path

import pytest
from naming_schemes import ASKED, BY_SITE, SCHEMES, patients_of
from scan_files import touch

from bundle_trainer.data.dataset import Dataset
from bundle_trainer.settings import Settings

ALPHABETS = ("0123456789abcdef", string.ascii_uppercase + string.digits, string.ascii_uppercase, string.digits)
OCCASIONS = (
    ("1", "2", "3"),
    ("001", "002", "003", "004", "005", "006"),
    ("slice07", "slice08", "slice09", "slice10"),
    ("baseline", "followup1", "6m", "fx5"),
    ("planning", "boost"),
    ("a", "b", "c"),
    ("0", "31", "62", "93", "124"),
)


def lay(names):
    touch("d", *(f"{folder}/{name}.png" for name in names for folder in ("images", "masks")))


def read(**options):
    return Dataset(Settings(data="d", **options)).split()


def lay_scheme(scheme, side_of=lambda patient: ""):
    """Return the patient of each file."""
    patients = {
        f"{side_of(patient)}{path.replace('*', kind)}.png": patient
        for path, patient in patients_of(scheme, 40).items()
        for kind in ("images", "masks")
    }
    root = touch("d", *patients)
    return {str(root / path): patient for path, patient in patients.items()}


def errors(split):
    return [finding.message for finding in split.findings if finding.severity == "error"]


@pytest.mark.parametrize("scheme", sorted(SCHEMES.keys() - ASKED))
def test_public_names_keep_each_patient_in_one_small_group(scheme):
    patients, split = lay_scheme(scheme), read()
    pairs = {(patients[case.fields["image"]], case.group or case.name) for case in split.cases}
    assert not errors(split) and len(pairs) == len({patient for patient, _ in pairs})
    assert max(Counter(group for _, group in pairs).values()) <= (12 if scheme in BY_SITE else 4)


@pytest.mark.parametrize("scheme", sorted(SCHEMES.keys() - ASKED - BY_SITE))
def test_public_names_raise_no_alarm_in_a_split_by_patient(scheme):
    lay_scheme(scheme, lambda patient: {0: "val/", 1: "test/"}.get(patient % 5, "train/"))
    assert not errors(read())


@pytest.mark.parametrize("scheme", sorted(ASKED))
def test_names_with_two_readings_stop_until_an_option_says(scheme):
    lay_scheme(scheme)
    assert "--group-by" in errors(read())[0] and not errors(read(group_by=r"-(\d+)"))


@pytest.mark.parametrize(("suffix", "stops"), [("nii.gz", True), ("png", False)])
def test_a_run_of_numbers_after_a_count_may_be_patients_unless_they_are_slices(suffix, stops):
    names = [f"{visit:03}-{number}.{suffix}" for visit in range(1, 6) for number in range(630, 642)]
    touch("d", *(f"{folder}/{name}" for name in names for folder in ("images", "masks")))
    assert bool(errors(read())) == stops


@pytest.mark.parametrize("start", ["AB{}_", "{1}{0}_IMG_", "{1}1_"])
def test_a_patient_before_a_long_count_is_no_cohort(start):
    initials = ("AB", "CD", "EF", "GH", "JK", "MN")
    lay(f"{start.format(at, own)}{scan:04}" for at, own in enumerate(initials) for scan in range(1, 5))
    assert len({case.group for case in read().cases}) == 6


def drawn_names(draw):
    """Return the patient of each name."""
    alphabet, gap, occasions = draw.choice(ALPHABETS), draw.choice("_-. "), draw.choice(OCCASIONS)
    length, order = draw.choice((6, 7, 8, 9, 12, 16, 32)), draw.sample(range(4), 4)
    fixed, counts = draw.choice(("", "MG", "study")), draw.random() < 0.3
    names = {}
    for _ in range(draw.randint(12, 40)):
        patient = draw.choice(alphabet.replace("0", "")) + "".join(draw.choices(alphabet, k=length - 1))
        for occasion in draw.sample(occasions, draw.randint(2, len(occasions))):
            fields = (patient, occasion, fixed, str(20586908 + 26 * len(names)) * counts)
            names[gap.join(filter(None, (fields[at] for at in order)))] = patient
    return names


@pytest.mark.parametrize("seed", range(100))
def test_no_patient_is_on_both_sides_unasked_and_the_advice_works(seed):
    lay(names := drawn_names(random.Random(seed)))
    split = read()
    if split.findings:
        split = read(group_by=shlex.split(split.findings[0].message.split("--group-by ")[1])[0].rstrip("."))
    train, val = ({names[Path(case.fields["image"]).stem] for case in side} for side in (split.train, split.val))
    assert val and not train & val and not split.findings


def test_a_few_words_are_patients_before_a_slice_and_are_asked_about_before_a_number():
    surnames = ("Brown", "Chen", "Garcia", "Novak", "Rossi")
    lay(f"{name}_slice{at}" for name in surnames for at in range(20))
    assert {case.group for case in read(val_split=0).train} == set(surnames)
    for file in list(Path("d").rglob("*.png")):
        file.rename(file.with_name(file.name.replace("slice", "")))
    assert "--group-by '^([^\\W_]+)'" in read().findings[0].message and not read(group_by="none").findings


@pytest.mark.parametrize(
    "name", ["slide{0}_{2}_10240", "patient{0}_{3}", "{0:03}_{3}", "{0:03}_201{1}", "m{0}_b{1}000"]
)
def test_coordinates_organs_and_years_raise_no_alarm(name):
    organs = ("liver", "spleen", "kidney", "aorta", "heart", "colon")
    lay(name.format(at // 6, at % 6, 1024 * (1 + at % 6), organs[at % 6]) for at in range(60))
    split = read()
    assert not split.findings and len({case.group for case in split.cases}) == 10


@pytest.mark.parametrize("step", [1, -1])
def test_a_longer_name_joins_no_other_patients(step):
    surnames = [f"{letter}mith" for letter in "ABCDEFGHIJKL"]
    scans = [(name, scan) for name in surnames for scan in ("sim", "boost")]
    lay("_".join(parts[::step]) for parts in (*scans, *((name, "boost", "thin") for name in surnames[:3])))
    split = read()
    assert not split.findings and {case.group for case in split.cases} == set(surnames)


def test_numbers_that_repeat_do_not_contradict_a_given_split():
    names = [f"{side}/{{}}/{kind}_{at}.png" for side, kind in (("train", "cyst"), ("val", "node")) for at in range(8)]
    touch("d", *(name.format(folder) for name in names for folder in ("images", "masks")))
    assert not read().findings


def pseudonym(number):
    return f"{random.Random(number).getrandbits(64):016x}"


@pytest.mark.parametrize(
    "patients",
    [
        {f"{kind}-{n}": (kind, n) for kind, count in (("Lung_Opacity", 30), ("Normal", 40)) for n in range(count)},
        {f"psma_{pseudonym(n // 2)}_20{15 + n % 7}-0{1 + n % 9}-11": n // 2 for n in range(80)},
        {f"{site}-{n:03}": (site, n) for site in ("CHUM", "CHUS", "HGJ", "HMR", "MDA") for n in range(6)},
        {
            f"fdg_{pseudonym(n // 2)[:10]}_03-1{n % 9}-200{n % 7}-NA-{'PET-CT KM' if n % 5 else 'CT'}-{7919 * n}": n
            // 2
            for n in range(80)
        },
    ],
)
def test_the_word_for_a_set_a_site_or_a_year_is_no_patient(patients):
    lay(patients)
    split = read()
    assert not [finding for finding in split.findings if finding.severity == "error"]
    assert 0.15 <= len(split.val) / len(patients) <= 0.25
    assert {patients[case.name] for case in split.train}.isdisjoint(patients[case.name] for case in split.val)
