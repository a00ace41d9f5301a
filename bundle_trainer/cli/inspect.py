"""`bt inspect`."""

from dataclasses import asdict
from typing import Any

from bundle_trainer.cli import options as o


@o.takes_settings("config", "set", "task", "id")
def inspect(bundle: o.BundleFolder, json: o.Json = False, **options: Any) -> None:
    """Show what a bundle expects and what was discovered in it. Runs none of its code.

    Example: bt inspect ./spleen
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        found = api.inspect(bundle, **options)
        output.document(asdict(found))
        missing = " ".join(found.missing_packages)
        output.facts(
            {
                "Bundle": f"{found.name} {found.version or ''}",
                "Description": found.description,
                "Config": [file.name for file in found.configs],
                "Multi-GPU config": found.multi_gpu_config and found.multi_gpu_config.name,
                "Task": found.task,
                "Inputs": [f"{name}: {_input(described)}" for name, described in found.inputs.items()],
                "Classes": ", ".join(f"{number} {name}" for number, name in enumerate(found.classes)),
                "Epochs": found.epochs,
                "Weights": found.weights,
                "Missing packages": missing and f"pip install {missing}",
                "Listed, not installed": ", ".join(found.listed_packages),
                "Migrations": list(found.migrations),
            }
        )
        output.facts(asdict(found.ids), title="Discovered ids (correct one with --id PART=ID)")


def _input(described: dict[str, Any]) -> str:
    keys = ("modality", "num_channels", "spatial_shape", "value_range")
    return ", ".join(f"{key.replace('_', ' ')} {described[key]}" for key in keys if described.get(key))
