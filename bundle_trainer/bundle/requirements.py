"""Tell which packages a bundle needs and this environment lacks, importing none of them."""

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config

_DISTRIBUTIONS = {
    "cucim": "cucim-cu12",
    "cv2": "opencv-python-headless",
    "generative": "monai-generative",
    "ignite": "pytorch-ignite",
    "nrrd": "pynrrd",
    "openslide": "openslide-python",
    "PIL": "Pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}
# MONAI imports these lazily, so nothing in the bundle's own files names them.
_NEEDED_BY = {
    "torchvision": r"(Rand)?TorchVision.*|RetinaNetDetector",
    "einops": r"SwinUNETR|UNETR|ViT|ViTAutoEnc",
    "pandas": r"CSV.*Dataset",
    "cucim": r"cuCIM",
    "openslide": r"OpenSlide",
}
# These need it only with some arguments, or have another way.
_OFTEN_NEEDED_BY = {
    "torchvision": r"RetinaNet|resnet_fpn_feature_extractor|PerceptualLoss",
    "einops": r"AutoencoderKL|DiffusionModelUNet",
    "itk": r"ITKReader",
    "skimage": r"(GenerateInstance|HoVerNet\w+PostProcessing|KeepLargestConnected|AddPointGuidanceSignal).*",
}


def distribution_of(module: str) -> str:
    """Return the name under which pip installs a top-level module."""
    return _DISTRIBUTIONS.get(module, module)


def imported_modules(statement: str) -> list[str]:
    """Return the modules that a config's `$import` statement names."""
    return list(_imports(code.parsed_import(statement)))


def is_local(root: Path, module: str) -> bool:
    """Tell whether a module is part of the bundle."""
    top = module.partition(".")[0]
    return (root / f"{top}.py").is_file() or any((root / top).rglob("*.py"))


def missing_packages(root: Path, config: Config, *ids: str, certain: bool = False) -> list[str]:
    """Return the names, as pip knows them, of absent packages that building `ids` needs.

    `metadata.json` is not asked, because it both omits needed packages and lists unneeded ones.
    With `certain`, only those are named without which the bundle cannot train.
    """
    needed = outside_modules(root, config, *ids, certain=certain)
    return sorted(
        distribution_of(top) for top in needed if top not in sys.modules and not importlib.util.find_spec(top)
    )


def outside_modules(root: Path, config: Config, *ids: str, certain: bool = False) -> set[str]:
    """Return the top-level modules that building `ids` imports, other than the bundle's own."""
    modules = _modules_named(root, config, ids, certain)
    seen: set[str] = set()
    outside = set()
    while modules:
        if (module := modules.pop()) in seen:
            continue
        seen.add(module)
        top = module.partition(".")[0]
        if is_local(root, module):
            if certain and any(b"sys.path" in file.read_bytes() for file, _ in _files(root, module)):
                return set()  # What looks like a missing package may be a module that the script finds by itself.
            modules += _local_imports(root, module)
        elif top.isidentifier():
            outside.add(top)
    return outside


def _modules_named(root: Path, config: Config, ids: Sequence[str], certain: bool) -> list[str]:
    """Return the modules that the config itself needs, without those that the bundle's scripts import in turn."""
    left_out = [id for id in config.components(*ids) if certain and _may_be_disabled(config, id)]
    values = [config[id] for id in config.reachable(*ids, stop=left_out)]
    if certain:
        values = [value for value in values if not code.is_import(value) and not code.has_branches(value)]
    modules = []
    for _, node in config.walk():
        # MONAI defers a failed import until its name is used.
        if code.is_import(node) and any(code.uses_import(value, node) for value in values):
            modules += imported_modules(node)
    needed_by = [*_NEEDED_BY.items(), *([] if certain else _OFTEN_NEEDED_BY.items())]
    for id in config.components(*ids, stop=left_out):
        module, _, name = str(config[id]["_target_"]).rpartition(".")
        if module:
            modules.append(module)
        if not is_local(root, module or "monai"):
            names = name, str(config.value(f"{id}#reader"))
            modules += [needed for needed, users in needed_by if any(re.fullmatch(users, n, re.I) for n in names)]
    return modules


def _may_be_disabled(config: Config, id: str) -> bool:
    return "_disabled_" in config[id] and bool(config.value(f"{id}#_disabled_", default=True))


def _files(root: Path, module: str) -> list[tuple[Path, list[str]]]:
    """Return the files that may be a module of the bundle, each with its package."""
    parts = module.split(".")
    found = (root.joinpath(*parts, "__init__.py"), parts), (root / f"{'/'.join(parts)}.py", parts[:-1])
    return [(file, package) for file, package in found if os.access(file, os.R_OK)]


def _local_imports(root: Path, module: str) -> Iterator[str]:
    if parent := module.rpartition(".")[0]:
        yield parent
    for file, package in _files(root, module):
        try:
            yield from _imports(ast.parse(file.read_bytes()), package)
        except (OSError, SyntaxError, ValueError):
            continue


def _imports(tree: ast.Module, package: list[str] | None = None) -> Iterator[str]:
    """Yield unconditional imports only: one inside `try` or a function may never run."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = (package or [])[: len(package or []) + 1 - node.level] if node.level else []
            for name in node.names:
                yield ".".join([*parents, *filter(None, [node.module]), name.name])
