"""Say, for each bundle of the model zoo, which kind of cases it takes and which of its sizes can shrink."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets import TopologySearch
from zoo_cases import Kind, arrays, boxes, film, latents, nuclei, nucleus, pictures, volumes


@dataclass(frozen=True)
class Stage:
    """One run. A key of `sizes` sets every id that ends with it. `takes` is the id for the earlier stage's weights.

    With `always`, every random transform fires.
    """

    sizes: Mapping[str, Any] = field(default_factory=dict)
    configs: tuple[str, ...] = ()
    takes: str | None = None
    always: bool = False


@dataclass(frozen=True)
class Recipe:
    """Each rank gets one `batch` of cases to train on.

    `download` writes, into a copy of the bundle, a stand-in for a file that its users download.
    """

    cases: Kind
    stages: tuple[Stage, ...] = (Stage(),)
    batch: int = 1
    download: Callable[[Path], None] | None = None


def _plain(cases: Kind, sizes: Mapping[str, Any] | None = None, batch: int = 1) -> Recipe:
    return Recipe(cases, (Stage(sizes or {}),), batch)


def _patch(size: int, crop: str = "spatial_size") -> dict[str, Any]:
    return {crop: [size] * 3, "inferer#roi_size": [size] * 3}


def _latent_diffusion(dimensions: int, sizes: Mapping[str, Any], unet: Mapping[str, Any]) -> Recipe:
    first = {"train_patch_size": [32] * dimensions, "autoencoder_def#channels": [32] * 3, "num_res_blocks": 1, **sizes}
    second = first | {"latent_shape": ["@latent_channels", *[8] * dimensions], **unet}
    configs = ("train_autoencoder.json", "train_diffusion.json")
    stages = (Stage(first, configs[:1]), Stage(second, configs, takes="load_autoencoder_path"))
    return Recipe(volumes(40, modalities=4), stages)


def _write_architecture(root: Path) -> None:
    """Stand in for the result of a DiNTS search with an architecture that is drawn at random."""
    torch.manual_seed(0)
    nodes, paths, cells, _ = TopologySearch(channel_mul=0.125, num_blocks=12, num_depths=4).decode()
    (root / "models").mkdir(exist_ok=True)
    torch.save({"node_a": nodes, "arch_code_a": paths, "arch_code_c": cells}, root / "models" / "search_code_18590.pt")


def _dints(cases: Kind) -> Recipe:
    return Recipe(cases, (Stage(_patch(32) | {"channel_mul": 0.25}),), download=_write_architecture)


_ONE_CROP = {"num_samples": 1}
_NARROW = {"network_def#filters": [4] * 6}
_ABDOMEN = {"spatial_size": [64, 64, 16], **_ONE_CROP, **_NARROW}
_FEW_STEPS = {"num_iters": 1, "num_substeps": 1}
_NARROW_VISTA = "$monai.networks.nets.vista3d132(encoder_embed_dim=8)"
_CT = (1.5, 1.5, 2)

RECIPES = {
    "brats_mri_axial_slices_generative_diffusion": _latent_diffusion(
        2, {"train_batch_size_slice": 2}, {"network_def#channels": [32] * 4}
    ),
    "brats_mri_generative_diffusion": _latent_diffusion(3, {}, {"network_def#channels": [32, 64, 64]}),
    "brats_mri_segmentation": _plain(volumes(16, (1, 2, 4), modalities=4), {"roi_size": [16] * 3}),
    "classification_template": _plain(pictures(32, label="class"), batch=2),
    "endoscopic_inbody_classification": _plain(pictures(32, True, "class"), {"spatial_size": [32, 32]}, batch=2),
    "endoscopic_tool_segmentation": _plain(pictures(64, True, "mask"), {"spatial_size": [64, 64]}),
    "lung_nodule_ct_detection": _plain(
        boxes(32), {"patch_size": [32, 32, 16], "val_patch_size": [32] * 3, "batch_size": 1}
    ),
    "maisi_ct_generative": _plain(latents(8)),
    "mednist_gan": _plain(pictures(64, field="reals"), batch=2),
    "mednist_reg": _plain(pictures(64), {"batch_size": 2}, batch=2),
    "multi_organ_segmentation": _dints(volumes(32, range(1, 8))),
    "pancreas_ct_dints_segmentation": _dints(volumes(32, (1, 2))),
    "pathology_nuclei_classification": _plain(nucleus(32), batch=2),
    "pathology_nuclei_segmentation_classification": _plain(nuclei(256)),
    "pathology_nuclick_annotation": _plain(nucleus(32)),
    "pathology_tumor_detection": _plain(pictures(64, True, "class")),
    "pediatric_abdominal_ct_segmentation": Recipe(
        volumes(32, (1, 2, 3), (1.5, 1.5, 3)), (Stage(_ABDOMEN), Stage(_ABDOMEN, ("train-multigpu.yaml",)))
    ),
    "prostate_mri_anatomy": _plain(volumes(32, (1, 2), (0.5,) * 3), _patch(32) | {"num_samples": 2}),
    "renalStructures_CECT_segmentation": _plain(
        volumes(32, range(1, 7), (0.8,) * 3, ("artery", "vein", "excret")), _patch(32) | _ONE_CROP | {"init_filters": 8}
    ),
    "renalStructures_UNEST_segmentation": _plain(volumes(96, (1, 2, 3)), _ONE_CROP),
    "segmentation_template": _plain(volumes(16, (1, 2, 3))),
    "spleen_ct_segmentation": _plain(volumes(32, spacing=_CT), _patch(32) | _ONE_CROP),
    "spleen_deepedit_annotation": _plain(volumes(32), {"spatial_size": [64, 32, 16], **_NARROW}),
    "swin_unetr_btcv_segmentation": _plain(
        volumes(64, range(1, 14), _CT), _patch(64) | _ONE_CROP | {"feature_size": 12}
    ),
    "valve_landmarks": _plain(arrays(256, (10, 15, 20, 25), points=True), _FEW_STEPS),
    "ventricular_short_axis_3label": _plain(arrays(64, (1, 2, 3)), _FEW_STEPS),
    "vista2d": _plain(pictures(64, True, "mask")),
    "vista3d": _plain(volumes(32, spacing=(1.5,) * 3), {"patch_size": [32] * 3, "network_def": _NARROW_VISTA}),
    "wholeBody_ct_segmentation": _plain(
        volumes(16, (1, 2, 104), (1.5,) * 3), {"roi_size": [16] * 3, "k_divisible": [16] * 3, "init_filters": 8}
    ),
    "wholeBrainSeg_Large_UNEST_segmentation": _plain(volumes(96, (1, 2, 132)), {"depths": [1, 1, 1]}),
}

# The true cause of each refusal, for a number of ranks or for any. Another refusal is a failure of the sweep.
REFUSALS: Mapping[tuple[str, int | None], str] = {
    ("maisi_ct_generative", None): "needs the file",
    ("mednist_reg", 2): "stream",
    ("pathology_tumor_detection", None): "pip install cucim-cu12",
    ("vista2d", None): "Python workflow",
}

# The bundles of other tasks whose own configs are quick enough to try, each with the files that its inference takes.
OWN_CONFIGS: Mapping[str, Kind | None] = {
    "lung_nodule_ct_detection": boxes(32),
    "mednist_gan": None,
    "mednist_reg": pictures(64),
    "valve_landmarks": film,
}
