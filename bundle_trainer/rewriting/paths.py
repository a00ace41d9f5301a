"""Let the bundle read its own files from anywhere, and write only into the run folder."""

from collections.abc import Iterator
from pathlib import PurePath

from bundle_trainer.bundle import code
from bundle_trainer.rewriting.draft import RUN_FOLDER, Change, Draft, warning

_WRITTEN = ("output_dir", "results_dir", "log_dir", "save_dir", "cache_dir", "dirname")


def anchor_inputs(draft: Draft) -> Iterator[Change]:
    """Bundles are written to be run from their own folder, so a relative path that exists there means that file."""
    edits = {}
    for id in draft.used():
        text = draft.config[id]
        if not isinstance(text, str) or code.is_computed(text) or id in draft.config.overridden.values():
            continue
        looks_like_path = "/" in text or PurePath(text).suffix or id.endswith(("dir", "path", "root"))
        can_be_path = 0 < len(text) < 256 and "\0" not in text
        if looks_like_path and can_be_path and not PurePath(text).is_absolute() and (draft.bundle.root / text).exists():
            ending = "/" if text.endswith("/") else ""
            edits[id] = code.literal(f"{draft.bundle.root / text}{ending}")
    if edits:
        yield Change("relative paths start at the bundle", edits)


def redirect_outputs(draft: Draft) -> Iterator[Change]:
    config = draft.config
    if savers := [id for id in draft.ids.savers if config.kind(id) == "CheckpointSaver"]:
        # A saver is idled and not removed, because overlays cut the handler list by position.
        idle = {"save_final": False, "save_key_metric": False, "save_interval": 0}
        edits = {f"{id}#{name}": value for id in savers for name, value in idle.items()}
        yield Change("`bt` saves the weights, atomically, in place of the bundle's savers", edits)
    if outputs := _outputs(draft):
        yield Change("the bundle writes into the run folder", outputs)
    for statement in map(config.source, draft.statements()):
        in_bundle = "bundle_root" in config.reachable(statement, stop=draft.ids.engines)
        if in_bundle and code.only_saves(config[statement]):
            yield warning(f"`{statement}` would save into the bundle, and is skipped.", {statement: code.NOTHING})


def _outputs(draft: Draft) -> dict[str, str]:
    """Return a place in the run folder for each id that says where to write, unless the user has set it."""
    config = draft.config
    arguments = [f"{id}#{name}" for id in draft.components() for name in _WRITTEN if name in config[id]]
    variables = [name for name in _WRITTEN if name in draft.used()]
    chosen = set(config.overridden.values()) - {"bundle_root"}
    outputs: dict[str, str] = {}
    for id in variables + arguments:
        used = config.reachable(id)
        placed_by_user = config.source(id) in chosen or (chosen.intersection(used) and "bundle_root" not in used)
        if config[id] is not None and not placed_by_user:
            # A cache is keyed by the case alone, so two datasets cannot share one.
            folder = f"outputs/cache/{len(outputs)}" if id.endswith("cache_dir") else "outputs"
            outputs[id] = code.path_below(RUN_FOLDER, folder)
    for id in (f"{id}#tracking_uri" for id in draft.components() if config.kind(id) == "MLFlowHandler"):
        used = config.reachable(id)
        if "bundle_root" in used and chosen.isdisjoint(used):
            outputs[id] = code.sqlite_uri_below(RUN_FOLDER, "outputs/mlflow.db")
    return outputs
