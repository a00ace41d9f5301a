"""Train every bundle of a Project-MONAI/model-zoo checkout on tiny cases: an epoch, then a resume for a second.

    python scripts/zoo.py ZOO RESULTS [BUNDLE ...] [--ranks 1 2] [--again] [--augment] [--keep]

Each run on one rank is then evaluated, used to predict and exported.

RESULTS keeps a file for each bundle and number of ranks, so the same command continues a sweep that was stopped.
It ends by printing the outcomes for the tables in docs/testing.md.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import socket
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from urllib.error import URLError

import monai
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from zoo_recipes import RECIPES, REFUSALS, Recipe, Stage
from zoo_uses import COLUMNS, FAILED, use

from bundle_trainer import api
from bundle_trainer.bundle import Bundle
from bundle_trainer.errors import BtError, InputError
from bundle_trainer.events import Event
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings

Result = dict[str, Any]
# The ranks are forked, because importing MONAI takes longer than most of these runs.
PROCESSES = multiprocessing.get_context("fork")
GRACE_SECONDS = 60


class Fault(Exception):
    """A run ended without an error, but did not do what it should."""


def forbid_downloads(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo" and arguments[0] not in (None, "localhost", "127.0.0.1", socket.gethostname()):
        raise URLError("the sweep stays offline")


def write_cases(recipe: Recipe, ranks: int, folder: Path) -> dict[str, Path]:
    """Give each rank one batch to train on and one to validate on, so that the ranks must pool their scores."""
    count, lists = recipe.batch * ranks, {}
    for side, numbers in (("data", range(count)), ("val_data", range(count, 2 * count))):
        lists[side] = folder / f"{side}.json"
        lists[side].write_text(json.dumps([recipe.cases(folder / f"case{number}", number) for number in numbers]))
    return lists


def always_augmenting(recipe: Recipe) -> Recipe:
    """In two steps, most random transforms never fire, and a fault in one would stay hidden."""
    return replace(recipe, stages=tuple(replace(stage, always=True) for stage in recipe.stages))


def options_for(root: Path, stage: Stage, ranks: int, lists: dict[str, Path], earlier: Path) -> dict[str, Any]:
    bundle = Bundle.read(root, Settings(config=stage.configs), distributed=ranks > 1)
    config, sizes = bundle.config, {}
    for name, size in stage.sizes.items():
        ids = [id for id, _ in config.walk() if f"#{id}".endswith(f"#{name}")]
        sizes |= dict.fromkeys(map(config.source, ids or [name]), size)
    if stage.always:
        sizes |= {id: 1.0 for id, _ in config.walk() if id.endswith("#prob")}
    if stage.takes:
        sizes[stage.takes] = Run(earlier).model
    return {"config": stage.configs, "set": sizes, "data": lists["data"]} | (
        {"val_data": lists["val_data"]} if bundle.ids.evaluator else {}
    )


def act(command: str, target: Path, options: dict[str, Any], environment: dict[str, str], pipe: Connection) -> None:
    """Be one rank. Report the warnings, and the sum of the parameters after each step of any optimizer."""
    os.environ.update(environment)
    sums, warnings = [], []

    def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = (each.detach() for group in optimizer.param_groups for each in group["params"])
        sums.append(sum(float(each.sum(dtype=torch.float64)) for each in parameters))

    def hear(event: Event) -> None:
        if event.kind == "warning":
            warnings.append(event.text)

    register_optimizer_step_post_hook(stepped)
    result: Result = {"sums": sums, "warnings": warnings}
    try:
        getattr(api, command)(target, on_event=hear, **options)
    except Exception as error:
        refused = isinstance(error, InputError) and not sums
        cause = str(error) if isinstance(error, BtError) else traceback.format_exc()
        result |= {"outcome": "refused" if refused else "failed", "cause": cause}
    pipe.send(result)


def launch(ranks: int, command: str, target: Path, options: dict[str, Any]) -> list[Result]:
    """Start the ranks with the variables that torchrun sets, and return their reports, any failure first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    running, results = {}, []
    for rank in range(ranks):
        environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if ranks > 1 else {}
        reader, writer = PROCESSES.Pipe(duplex=False)
        running[reader] = PROCESSES.Process(target=act, args=(command, target, options, environment, writer))
        running[reader].start()
        writer.close()
    waiting = list(running)
    while waiting and (ready := wait(waiting, GRACE_SECONDS if results else None)):
        for reader in ready:
            waiting.remove(reader)
            try:
                results.append(reader.recv())
            except EOFError:
                results.append({"outcome": "failed", "cause": "A rank died.", "warnings": []})
    results += [{"outcome": "failed", "cause": "A rank hangs.", "warnings": []} for _ in waiting]
    for process in running.values():
        process.kill()
        process.join()
    return sorted(results, key=lambda result: ("failed", "refused", None).index(result.get("outcome")))


def verify(run: Run, epochs: int, reports: list[Result]) -> None:
    record, rows, sums = run.record, run.metrics, reports[0]["sums"]
    faults = {
        "The run did not finish its epochs.": [row["epoch"] for row in rows] != list(range(1, epochs + 1)),
        "It ran on another number of ranks.": record.world_size != len(reports),
        "No optimizer took a step.": not sums,
        "An epoch has no loss.": any(row["train_loss"] is None for row in rows),
        "The ranks' parameters differ.": any(report["sums"] != sums for report in reports),
        "Validation gave no score.": record.ids.evaluator and not (record.best and record.best.metric in rows[-1]),
        "The weights or the checkpoint were not saved.": not (run.model.exists() and run.checkpoints),
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise Fault(fault)


def sweep_one(root: Path, recipe: Recipe, ranks: int, folder: Path) -> Result:
    lists, warnings = write_cases(recipe, ranks, folder), []
    if recipe.download:
        root = Path(shutil.copytree(root, folder / root.name))
        recipe.download(root)
    fixed = {"epochs": 1, "batch_size": recipe.batch, "workers": 0, "device": "cpu", "pretrained": False}
    try:
        for number, stage in enumerate(recipe.stages):
            run, sums = Run(folder / f"run{number}"), []
            options = options_for(root, stage, ranks, lists, folder / f"run{number - 1}") | fixed | {"out": run.folder}
            for epochs, call in enumerate((("train", root, options), ("resume", run.folder, {"epochs": 2})), 1):
                reports = launch(ranks, *call)
                warnings += [text for report in reports for text in report["warnings"] if text not in warnings]
                if "outcome" in reports[0]:
                    outcome = "failed" if number or epochs > 1 else reports[0]["outcome"]
                    return {"outcome": outcome, "cause": reports[0]["cause"], "warnings": warnings}
                verify(run, epochs, reports)
                sums.append(reports[0]["sums"][-1])
            if sums[0] == sums[1]:
                raise Fault("The second epoch changed no parameter.")
    except (Fault, InputError) as error:
        return {"outcome": "failed" if number or isinstance(error, Fault) else "refused", "cause": str(error)}
    result = {"outcome": "trains", "warnings": warnings}
    if ranks > 1:
        return result
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return result | process.submit(use, run).result()


def understands(root: Path) -> bool:
    try:
        api.inspect(root)
    except InputError:
        return False
    return True


def table(results: Path) -> str:
    lines = ["| Bundle | Inspected | One rank | Two ranks |", "|---|---|---|---|"]
    for name in RECIPES:
        files = [results / f"{name}.{ranks}.json" for ranks in (1, 2)]
        found = [json.loads(file.read_text()) if file.exists() else {"outcome": "not run"} for file in files]
        inspected = next(("yes" if each["inspected"] else "no" for each in found if "inspected" in each), "not run")
        lines.append(f"| `{name}` | {' | '.join([inspected, *(each['outcome'] for each in found)])} |")
    return "\n".join(lines)


def table_of_uses(results: Path) -> str:
    lines = [f"| Bundle | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|"]
    for name in RECIPES:
        file = results / f"{name}.1.json"
        if cells := file.exists() and json.loads(file.read_text()).get("cells"):
            lines.append(f"| `{name}` | {' | '.join(cells.values())} |")
    return "\n".join(lines)


def has_failed(result: Result) -> bool:
    return FAILED in (result["outcome"], *result.get("cells", {}).values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path, help="the checkout, which is only read")
    parser.add_argument("results", type=Path)
    parser.add_argument("bundles", nargs="*", metavar="BUNDLE", help="default: all")
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2), default=[1, 2])
    parser.add_argument("--again", action="store_true", help="also repeat what has trained or was refused")
    parser.add_argument("--augment", action="store_true", help="make every random transform fire; use other RESULTS")
    parser.add_argument("--keep", action="store_true", help="keep the weights, which can be a gigabyte for a run")
    arguments = parser.parse_args()
    models, results = arguments.zoo.resolve() / "models", arguments.results.resolve()
    names = arguments.bundles or list(RECIPES)
    if unknown := [name for name in names if name not in RECIPES or not (models / name).is_dir()]:
        parser.error(f"{unknown[0]} must be a folder in {models}, and have a recipe in zoo_recipes.py.")

    os.environ.update(HF_HUB_OFFLINE="1", BT_CACHE_DIR=str(results / "cache"), CUDA_VISIBLE_DEVICES="")
    sys.addaudithook(forbid_downloads)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    failed = False
    for ranks, name in ((ranks, name) for ranks in arguments.ranks for name in names):
        file, folder = results / f"{name}.{ranks}.json", results / f"{name}.{ranks}"
        if file.exists() and not arguments.again and not has_failed(json.loads(file.read_text())):
            continue
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        started = time.monotonic()
        recipe = always_augmenting(RECIPES[name]) if arguments.augment else RECIPES[name]
        result = sweep_one(models / name, recipe, ranks, folder)
        for tensors in [] if arguments.keep else folder.rglob("*.pt"):
            tensors.unlink()
        expected = REFUSALS.get((name, ranks)) or REFUSALS.get((name, None))
        if result["outcome"] == "refused" and not (expected and expected in result["cause"]):
            result["outcome"] = "failed"
        result |= {"inspected": understands(models / name), "seconds": round(time.monotonic() - started)}
        file.write_text(json.dumps(result | {"monai": monai.__version__, "torch": torch.__version__}, indent=2))
        details = result.get("cause") or result.get("cells", "")
        print(f"{name} on {ranks}: {result['outcome']} ({result['seconds']} s) {details}", flush=True)
        failed |= has_failed(result)
    print(table(results), table_of_uses(results), sep="\n\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
