"""However patients are named, and wherever in the name, none is on both sides unasked."""

import random
import shlex
import string
from pathlib import Path

import pytest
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
