"""Predict with a model of a task that `bt` does not know, by running its bundle's own inference config."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import config_file
from bundle_trainer.bundle.discovery import data_slot
from bundle_trainer.bundle.inference import WEIGHTS, leads_to, load_exported_weights
from bundle_trainer.bundle.transforms import loader_steps
from bundle_trainer.data.case import Case
from bundle_trainer.data.names import paths
from bundle_trainer.errors import InputError
from bundle_trainer.failures import errors_of_threads
from bundle_trainer.model import Model
from bundle_trainer.model.building import inside, parser_for
from bundle_trainer.model.inference_config import own_config
from bundle_trainer.model.weights import match_weights, read_weights
from bundle_trainer.rewriting.cases import cases_as_taken, replacement
from bundle_trainer.runs import Run

_WRITTEN = ("output_dir", "results_dir", "save_dir")


class OwnInference:
    """`takes_cases` is false for a config that reads no files, as one that generates images."""

    def __init__(self, model: Model) -> None:
        self._model = model
        if model.inference.config:
            self._config = Config(model.inference.config)
        elif file := config_file(model.root, "inference"):
            self._config = own_config(model, file).config
        else:
            raise InputError(
                f"{model.name} has no inference config, and `bt` cannot make one for its task. "
                "If it segments, classifies or measures, name that with --task."
            )
        config = self._config
        self._start = _start_of(config, model.name)
        loaders = (f"{id}#val_data_loader" for id in config.components(self._start))
        self._loader = next((config.source(id) for id in loaders if config.get(id)), None)
        self._slot = data_slot(config, self._loader)
        reads = any("Load" in step.name for step in loader_steps(config, self._loader))
        lists = any(code.reads_files(config[id]) for id in config.reachable(*filter(None, [self._slot])))
        self.takes_cases = bool(self._slot) and (reads or lists)

    def run(self, cases: Sequence[Case], folder: Path, device: torch.device) -> None:
        """Let the config write into an empty folder, and see that it has used the model's weights."""
        model, config = self._model, self._config.copy()
        self._write_into(config, folder)
        if self._slot and self.takes_cases:
            given = cases_as_taken(config, code.expression("bt_cases"), cases, self._slot, self._loader)
            config[config.source(self._slot)] = replacement(config, config.source(self._slot), given)
            if "dataset_dir" in config:  # Savers repeat the folders below it.
                homes = [Path(file).parent for case in cases for file in paths(case.fields)]
                config["dataset_dir"] = code.literal(top := os.path.commonpath(homes))
                for home in homes:
                    (folder / home.relative_to(top)).mkdir(parents=True, exist_ok=True)
        is_other = model.weights != model.root / WEIGHTS
        if is_other and model.inference.config:
            load_exported_weights(config, leads_to(config, model.inference.parts.network))
        with TemporaryDirectory(prefix="bt-") as scratch, inside(model):
            beside = model.replace(root=_root_with_weights(model, Path(scratch)))
            parser = parser_for(config, beside, device, bt_cases=[dict(case.fields) for case in cases])
            with errors_of_threads():
                for id in (id for id in ("initialize", self._start, "finalize") if id in config):
                    parser.get_parsed_content(id)
            if is_other and not _any_holds(list(parser.ref_resolver.resolved_content.values()), model.weights):
                raise InputError(
                    f"No network of the inference config had the weights of {model.weights}, so its results were "
                    f"dropped. Let that config load {WEIGHTS} from its bundle_root."
                )

    def _write_into(self, config: Config, folder: Path) -> None:
        used = config.reachable(self._start, "initialize", "finalize")
        places = [id for id in used if id.rpartition("#")[2] in _WRITTEN and code.alias(config[id]) not in _WRITTEN]
        if not places:
            raise InputError(
                f"The inference config of {self._model.name} has no output_dir, so it saves nothing. Add one."
            )
        config.update(dict.fromkeys(places, code.literal(str(folder))))


def _start_of(config: Config, name: str) -> str:
    """MONAI starts at the id `run`. Older bundles have another name for it."""
    starts = (id for id in config.content for step in config.steps(id) if code.calls_run(config[step]))
    if start := "run" if "run" in config else next(starts, None):
        return start
    raise InputError(f"The inference config of {name} has no id `run`, and none that runs an evaluator. Add one.")


def _root_with_weights(model: Model, root: Path) -> Path:
    """Fill a folder with links to the bundle's files, but to the model's weights. A run's copy lacks the large ones."""
    sources = [model.root, *([Run(model.run).record.bundle] if model.run else [])]
    (root / "models").mkdir()
    (root / WEIGHTS).symlink_to(model.weights)
    for source in sources:
        for entry in (*source.glob("*"), *source.glob("models/*")):
            if not (link := root / entry.relative_to(source)).exists():
                link.symlink_to(entry)
    return root


def _any_holds(built: Sequence[Any], weights: Path) -> bool:
    content = read_weights(weights)
    for network in (each for each in built if isinstance(each, torch.nn.Module)):
        match, state = match_weights(content, network), network.state_dict()
        same = (torch.equal(state[name].cpu(), value.to(state[name].dtype)) for name, value in match.tensors.items())
        if match.tensors and not match.skipped and all(same):
            return True
    return False
