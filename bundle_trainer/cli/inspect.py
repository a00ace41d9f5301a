"""`bt inspect`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.cli.output import Output
    from bundle_trainer.report.describe import Description


@o.takes_settings("inspect")
def inspect(bundle: o.BundleFolder, json: o.Json = False, **options: Any) -> None:
    """Show what a bundle expects and what was discovered in it. Runs none of its code.

    Example: bt inspect ./spleen
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        found = api.inspect(bundle, **options)
        output.document(asdict(found))
        if found.stages:
            output.facts(_about(found) | _packages(found))
            for number, stage in enumerate(found.stages, 1):
                output.facts(_training(stage), f"Stage {number} of {len(found.stages)}")
                _show_ids_and_obstacle(output, stage)
        else:
            output.facts(_about(found) | _training(found) | _packages(found))
        _show_ids_and_obstacle(output, found)


def _about(found: "Description") -> dict[str, object]:
    return {
        "Bundle": f"{found.name} {found.version or ''}",
        "Description": found.description,
        "Inputs": [f"{name}: {_input(described)}" for name, described in found.inputs.items()],
        "Classes": ", ".join(f"{number} {name}" for number, name in enumerate(found.classes)),
    }


def _training(found: "Description") -> dict[str, object]:
    return {
        "Config": [file.name for file in found.configs],
        "Multi-GPU config": found.multi_gpu_config and found.multi_gpu_config.name,
        "Task": found.task,
        "Network": found.network or "unknown",
        "Epochs": found.epochs,
        "Weights": found.weights,
        "Migrations": found.migrations,
    }


def _packages(found: "Description") -> dict[str, object]:
    missing = " ".join(found.missing_packages)
    return {
        "Missing packages": missing and f"pip install {missing}",
        "Listed, not installed": ", ".join(found.listed_packages),
    }


def _show_ids_and_obstacle(output: "Output", found: "Description") -> None:
    if found.ids:
        output.facts(asdict(found.ids), title="Discovered ids (correct one with --id PART=ID)")
    if found.obstacle:
        output.results.print(f"\n{found.obstacle}", style="yellow")


def _input(described: dict[str, Any]) -> str:
    keys = ("modality", "num_channels", "spatial_shape", "value_range")
    return ", ".join(f"{key.replace('_', ' ')} {described[key]}" for key in keys if described.get(key))
