"""Each format of a result reads back voxel for voxel: through `bt`, and through other programs where installed."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import geometry, save_dicom
from scipy.spatial.transform import Rotation
from whole_image_files import read_rows

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.scans import read_image, read_mask
from bundle_trainer.data.formats.segments import segment_names
from bundle_trainer.data.grid import Scan, resample
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.errors import InputError
from bundle_trainer.inference.results_folder import ResultsFolder
from bundle_trainer.rewriting.classes import regions_of
from bundle_trainer.tasks.segmentation.writing import MaskWriter
from bundle_trainer.tasks.values import OutputOptions, Prediction

SHAPE, NAMES = (22, 18, 7), ["background", "Läsion", "absent", "specks"]
FORMATS = ("seg.nrrd", "dicom-seg", "rtstruct")
TURNS = {"axial": (0, 0, 0), "oblique": (25, -15, 10), "sagittal": (90, 0, 90)}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def series(turn="oblique", **odd):
    affine = np.eye(4)
    affine[:3] = np.c_[
        Rotation.from_euler("xyz", TURNS[turn], degrees=True).as_matrix() * (-0.8, -0.9, 2.5), (5, -7, 30)
    ]
    tags = {"FrameOfReferenceUID": "1.2.826.0.1.5", "StudyInstanceUID": "1.2.826.0.1.6", "SliceThickness": 2.5}
    tags |= {"PatientName": "Müller^A", "SpecificCharacterSet": "ISO_IR 100"} | odd
    for place, index in enumerate(np.random.default_rng(0).permutation(SHAPE[2])):
        save_dicom(f"ct/{place}.dcm", np.zeros(SHAPE[1::-1], np.int16), **geometry(affine, index), **tags)
    return Path("ct").absolute()


def awkward_mask():
    """A ring around an island at the image's edge, a slice left empty, and specks that touch by their corners."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[:11, :10, [0, 1, 3]] = 1
    mask[2:9, 2:8, 1] = 0
    mask[4:6, 4:6, 1] = 1
    mask[12:, :, 3:] = 3 * (np.random.default_rng(0).random((10, 18, 4)) < 0.6)
    return mask


def written(source, mask, format, labels=None):
    case, scan = Case("p", {"image": str(source)}), Scan(mask[None], read_image(source).affine)
    labels = labels or LabelSchema("masks", NAMES, (0, 1, 2, 3))
    writer = MaskWriter(OutputOptions("model", labels, format=format))
    folder = ResultsFolder(out := Path("out").absolute(), writer, "model", overwrite=True, reuses=False)
    out.mkdir(exist_ok=True)
    with folder.open():
        for each in folder.missing([case]):
            assert folder.add(each, Prediction(scan, scan.array)) is None
    return out / writer.files(case)[0]


def on_grid(file, source):
    return resample(read_image(file), read_image(source)).array[0]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mask", [awkward_mask(), np.zeros(SHAPE, np.uint8)], ids=["awkward", "empty"])
def test_bt_reads_its_results_back(turn, format, mask):
    source = series(turn)
    file, image = written(source, mask, format), read_image(source)
    assert list(segment_names(file)) == NAMES[1:]
    assert np.array_equal(read_mask(file, image)[0].array[0], mask)
    row = read_rows("out/volumes.csv")[0]
    assert float(row["volume_Läsion"]) == pytest.approx((mask == 1).sum() * 0.8 * 0.9 * 2.5 / 1000, rel=1e-4)
    assert (row["unit"], row["volume_absent"]) == ("ml", "0")


@pytest.mark.parametrize("turn", TURNS)
def test_itk_reads_a_seg_nrrd_on_its_series(turn):
    source = series(turn)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(source)))
    mask = sitk.ReadImage(written(source, awkward_mask(), "seg.nrrd"))
    placed = sitk.Resample(mask, image, interpolator=sitk.sitkNearestNeighbor)
    assert np.array_equal(sitk.GetArrayFromImage(placed).T, awkward_mask())


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_dicom_result_joins_its_study_and_says_what_made_it(format):
    source = series()
    result = pydicom.dcmread(written(source, awkward_mask(), format))
    referred = {each.value for each in result.iterall() if each.keyword == "ReferencedSOPInstanceUID"}
    assert referred >= {pydicom.dcmread(file).SOPInstanceUID for file in source.iterdir()}
    assert (result.StudyInstanceUID, result.PatientName) == ("1.2.826.0.1.6", "Müller^A")
    assert [each.value for each in result.iterall()].count("AUTOMATIC") == 3


@pytest.mark.parametrize("format", FORMATS)
def test_overlapping_regions_each_keep_all_their_voxels(format):
    source, mask = series(), awkward_mask()
    file = written(source, mask, format, regions_of("whole=1+3,core=3"))
    image = read_image(source)
    for name, expected in {"whole": mask > 0, "core": mask == 3}.items():
        alone = dict.fromkeys(("whole", "core"), 0) | {name: 1}
        assert np.array_equal(read_mask(file, image, segments=alone)[0].array[0] > 0, expected)


def test_a_seg_has_a_thickness_and_a_valid_sex_where_its_series_has_not():
    seg = pydicom.dcmread(written(series(SliceThickness=None, PatientSex="U"), awkward_mask(), "dicom-seg"))
    assert seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness == pytest.approx(2.5)
    assert not seg.PatientSex


def test_volumes_of_other_cases_stay_and_a_table_of_the_users_is_not_replaced():
    source = series()
    Path("out").mkdir()
    Path("out/volumes.csv").write_text("case,unit,volume_specks\nearlier,ml,2\np,ml,9\n")
    written(source, np.zeros(SHAPE, np.uint8), "nifti")
    assert [(row["case"], row["volume_specks"]) for row in read_rows("out/volumes.csv")] == [
        ("earlier", "2"),
        ("p", "0"),
    ]
    Path("out/volumes.csv").write_text("my,own\n1,2\n")
    with pytest.raises(InputError, match="has not written it"):
        writer = MaskWriter(OutputOptions("model", LabelSchema("masks", NAMES, tuple(range(len(NAMES))))))
        ResultsFolder(Path("out"), writer, "model", overwrite=False, reuses=True).missing([])


@needs("dciodvfy")
@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("mask", [awkward_mask(), np.zeros(SHAPE, np.uint8)], ids=["awkward", "empty"])
def test_dciodvfy_finds_no_error(format, mask):
    assert "Error" not in run("dciodvfy", written(series(), mask, format))


@needs("segimage2itkimage")
@pytest.mark.parametrize("turn", TURNS)
def test_dcmqi_reads_a_seg_back(turn):
    source, mask = series(turn), awkward_mask()
    run("segimage2itkimage", "--inputDICOM", written(source, mask, "dicom-seg"), "--outputDirectory", ".", "-t", "nrrd")
    assert np.array_equal(sum(on_grid(file, source) for file in Path().glob("*.nrrd")), mask)


@needs("plastimatch")
@pytest.mark.parametrize("turn", ["axial", "oblique"])
def test_plastimatch_reads_an_rtstruct_back(turn):
    source, mask = series(turn), awkward_mask()
    grid, file = written(source, mask, "nifti"), written(source, mask, "rtstruct")
    run(
        "plastimatch", "convert", "--input", file, "--fixed", grid, "--output-prefix", "read", "--prefix-format", "nrrd"
    )
    assert np.array_equal(on_grid(next(Path("read").glob("L*sion.nrrd")), source), mask == 1)
    assert np.array_equal(on_grid("read/specks.nrrd", source), mask == 3)
