"""Let the bundle read its own files from anywhere, and write only into the run folder."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from bundle_trainer.bundle.config import literal
from bundle_trainer.plan.draft import RUN_FOLDER, Change, Draft, warning

_WRITTEN = ("output_dir", "results_dir", "log_dir", "save_dir", "cache_dir", "dirname")
_SAVES = re.compile(r"\$(?!.*\.run\().*\b(save|savez|save_state|imsave)\(", re.DOTALL)


def anchor_inputs(draft: Draft) -> Iterator[Change]:
    """Bundles are written to be run from their own folder, so a relative path that exists there means that file."""
    edits = {}
    for id in draft.used():
        text = draft.config[id]
        if not isinstance(text, str) or text.startswith(("$", "@")) or id in draft.bundle.overridden:
            continue
        named = "/" in text or PurePath(text).suffix or id.endswith(("dir", "path", "root"))
        is_path = named and 0 < len(text) < 256 and "\0" not in text
        if is_path and not PurePath(text).is_absolute() and (draft.bundle.root / text).exists():
            edits[id] = literal(str(draft.bundle.root / text) + "/" * text.endswith("/"))
    if edits:
        yield Change("relative paths start at the bundle", edits)


def redirect_outputs(draft: Draft) -> Iterator[Change]:
    config = draft.config
    if savers := [id for id in draft.ids.savers if config.kind(id) == "CheckpointSaver"]:
        # A saver is idled and not removed, because overlays cut the handler list by position.
        idle = {"save_final": False, "save_key_metric": False, "save_interval": 0}
        edits = {f"{id}#{name}": value for id in savers for name, value in idle.items()}
        yield Change("`bt` saves the weights, atomically, in place of the bundle's savers", edits)

    arguments = [f"{id}#{name}" for id in draft.components() for name in _WRITTEN if name in config[id]]
    variables = [name for name in _WRITTEN if name in draft.used()]
    chosen = set(draft.bundle.overridden) - {"bundle_root"}
    outputs: dict[str, object] = {}
    for id in variables + arguments:
        used = config.reachable(id)
        placed_by_user = config.source(id) in chosen or (chosen.intersection(used) and "bundle_root" not in used)
        if config[id] is not None and not placed_by_user:
            # A cache is keyed by the case alone, so two datasets cannot share one.
            folder = f"outputs/cache/{len(outputs)}" if id.endswith("cache_dir") else "outputs"
            outputs[id] = f"$@{RUN_FOLDER} + '/{folder}'"
    for id in (f"{id}#tracking_uri" for id in draft.components() if config.kind(id) == "MLFlowHandler"):
        if "bundle_root" in (used := config.reachable(id)) and not chosen.intersection(used):
            outputs[id] = f"$'sqlite:///' + @{RUN_FOLDER} + '/outputs/mlflow.db'"
    if outputs:
        yield Change("the bundle writes into the run folder", outputs)
    for step in (step for id in ("initialize", draft.ids.run, "finalize") for step in config.steps(id)):
        statement = config.source(step)
        if _SAVES.match(str(config[statement])) and "bundle_root" in config.reachable(
            statement, stop=draft.ids.engines
        ):
            yield warning(f"`{statement}` would save into the bundle, and is skipped.", {statement: "$None"})
