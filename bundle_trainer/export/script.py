"""Give a planned model's ONNX file the script that takes a scan to its mask without MONAI."""

import ast
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bundle_trainer.autoconfig.template.scripts import transforms
from bundle_trainer.data.names import PICTURES
from bundle_trainer.events import emit
from bundle_trainer.model import Model

SCRIPT = "predict.py"


def write_script(model: Model, processing: Mapping[str, Any], root: Path) -> bool:
    """Write it if it knows every step of the model, and tell whether it does."""
    from bundle_trainer.export.shipped import predict  # It needs onnxruntime.

    if not (model.labels.are_masks and "network" in model.spec.roles.values()):
        return False
    own, planned = model.root / "scripts" / "transforms.py", inspect.getsource(transforms)
    steps = [*processing["before"], processing["inferer"], *processing["after"]]
    if not own.is_file() or own.read_text("utf-8") != planned:
        reason = "the run's scripts/transforms.py is not that of today's plans"
    elif (ending := processing["file_type"]) not in (".nii", ".nii.gz", *PICTURES):
        reason = f"that reads no {ending} files"
    elif unknown := [step["name"] for step in steps if not _is_known(step, predict)]:
        reason = f"that cannot do {unknown[0]} as the config has it"
    else:
        (root / SCRIPT).write_text(_standalone(inspect.getsource(predict), planned), encoding="utf-8")
        return True
    emit("notice", f"The export has no {SCRIPT}, since {reason}. Its card lists the steps around the network.")
    return False


def _is_known(step: dict[str, Any], predict: Any) -> bool:
    """Tell whether the script has this step, with just these arguments."""
    if step["name"] not in predict.STEPS:
        return False
    function, granted = predict.STEPS[step["name"]]
    taken = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return granted.items() <= step.items() and predict.arguments_of(step).keys() <= taken.keys()


def _standalone(script: str, planned: str) -> str:
    """Put the functions that the script imports from a plan's transforms, and their constants, in that line's place."""
    statement = next(
        node
        for node in ast.parse(script).body
        if isinstance(node, ast.ImportFrom) and node.module == transforms.__name__
    )
    names, nodes = {each.name for each in statement.names}, ast.parse(planned).body
    constants = [node for node in nodes if isinstance(node, ast.Assign)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name in names]
    parts = [
        "\n".join(map(ast.unparse, constants)),
        *(str(ast.get_source_segment(planned, node)) for node in functions),
    ]
    return script.replace(str(ast.get_source_segment(script, statement)), "\n\n\n".join(parts) + "\n")
