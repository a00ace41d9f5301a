"""Every setting, declared once. A field's name is its flag, its key in a settings file and its argument in Python."""

from collections.abc import Iterator
from inspect import get_annotations
from typing import Annotated, ClassVar, Literal, get_args

from annotated_types import Ge, Gt, Le, Lt

from bundle_trainer.settings import values
from bundle_trainer.settings.flags import Flag
from bundle_trainer.settings.values import (
    Count,
    Index,
    Keys,
    Location,
    Locations,
    Positive,
    Seconds,
    Share,
    Texts,
    read_regions,
)

DEFAULT_VAL_SPLIT = 0.2
Speed = Literal["off", "safe", "max"]


class Group:
    """Settings that share a panel of the help. A value of `None` leaves the choice to the bundle."""

    panel: ClassVar[str]

    def conflicts(self) -> Iterator[str]:
        """Yield a sentence for each way in which the group's values contradict each other."""
        yield from ()


class CaseSettings(Group):
    panel = "Cases"

    data: Annotated[
        Locations,
        Flag("The cases. May repeat. Default: the bundle's own data.", "PATH", repeats=True, is_path=True),
    ] = ()
    val_data: Annotated[Locations, Flag("Separate cases to validate on.", "PATH", repeats=True, is_path=True)] = ()
    val_split: Annotated[
        values.ValSplit, Flag(f"Share to validate on: {DEFAULT_VAL_SPLIT}. 0: none. bundle: its own.", "F")
    ] = None
    fold: Annotated[Index | None, Flag("Validate on fold K, counted from 0.", "K")] = None
    folds: Annotated[int | None, Ge(2), Flag("Cross-validate: train N runs, and report their mean.", "N")] = None
    split_seed: Annotated[Index | None, Flag("The seed of the split. Default: --seed.", "N")] = None
    group_by: Annotated[
        str | None, Flag("Split by patient. Default: the patients found in the data.", "FIELD|REGEX|none")
    ] = None
    per_slice: Annotated[bool, Flag("Score slices, not patients.")] = False
    limit: Annotated[Count | None, Flag("Train on only N cases, for a smoke test.", "N")] = None
    images: Annotated[
        Texts, Flag("Where the images are. Repeat it for each modality.", "COLUMN|GLOB", repeats=True)
    ] = ()
    labels: Annotated[
        values.Labels,
        Flag("Where the labels are. Repeat it for each structure or finding.", "COLUMN|GLOB", repeats=True),
    ] = None
    label_map: Annotated[values.LabelMap, Flag("Change label values as they are loaded.", "255=1,4..9=3")] = {}
    ignore_label: Annotated[int | None, Flag("Leave this label value out of the loss and all scores.", "N")] = None
    undrawn: Annotated[
        values.Undrawn, Flag("Empty slices or missing classes are unknown. none: absent.", "slices|classes|none")
    ] = ()
    unlabelled: Annotated[
        values.Unlabelled,
        Flag(
            "More scans without masks to learn from. none: use no such scan.", "PATH|none", repeats=True, is_path=True
        ),
    ] = ()
    regions: Annotated[values.Regions, Flag("Learn overlapping classes, each a union of values.", "NAME=1+2,...")] = (
        None
    )
    align_labels: Annotated[bool, Flag("Resample each mask onto its image.")] = False
    align_images: Annotated[bool, Flag("Resample a case's further modalities onto its first.")] = False
    check: Annotated[bool, Flag("Check every case first.")] = True
    skip_bad: Annotated[bool, Flag("Leave out the cases that the check finds faulty, and list them.")] = False

    def conflicts(self) -> Iterator[str]:
        ignored = self.ignore_label
        if ignored in self.label_map and ignored not in self.label_map.values():
            yield f"--label-map changes {ignored} before --ignore-label can find it. Ignore its new value, or drop one."
        if self.regions and any(ignored in region.values for region in read_regions(self.regions)):
            yield f"The label {ignored} is ignored, so it cannot be part of the regions {self.regions}. Take it out."
        if self.skip_bad and not self.check:
            yield "--skip-bad leaves out what the check finds, so it cannot go with --no-check. Drop one."
        if self.val_data and self.val_split is not None:
            yield "--val-data and --val-split both choose the validation cases. Drop one."
        if (self.fold is not None or self.folds) and (self.val_data or self.val_split is not None):
            yield "--fold and --folds choose the validation cases, so drop --val-data and --val-split."
        if self.folds and (self.fold or 0) >= self.folds:
            yield f"--fold counts from 0, so it must be below --folds {self.folds}."


class BundleSettings(Group):
    panel = "The bundle"

    config: Annotated[
        values.ConfigFiles, Flag("Another config than train.json. Repeat it to merge several.", "FILE", repeats=True)
    ] = ()
    set: Annotated[values.Overrides, Flag("Set any id of the config. May repeat.", "ID=VALUE", repeats=True)] = {}
    id: Annotated[
        values.NamedIds, Flag("Name a part that was not found, as in trainer=my#trainer.", "PART=ID", repeats=True)
    ] = {}
    task: Annotated[
        values.TaskName | None, Flag(f"One of {', '.join(get_args(values.TaskName))}. Default: a guess.", "NAME")
    ] = None
    adapt: Annotated[bool, Flag("Fit the bundle's intensity window, spacing and patch to the cases.")] = False
    gpu_memory: Annotated[
        values.Bytes | None, Flag("Without a bundle: plan for a GPU of this size, here or elsewhere.", "24G", unit="B")
    ] = None
    epochs: Annotated[Count | None, Flag("Epochs to train. Schedules follow.", "N", resumable=True)] = None
    batch_size: Annotated[
        values.BatchSize, Flag("Cases in a batch, on each device. auto: as many as fit.", "N|auto", resumable=True)
    ] = None
    lr: Annotated[Positive | None, Flag("The learning rate.", "RATE")] = None
    boundary_loss: Annotated[Share | None, Flag("Add the boundary loss, with this final weight.", "WEIGHT")] = None
    allow_pickle: Annotated[bool, Flag("Let an old bundle unpickle its files, which can run code.")] = False


class WeightSettings(Group):
    panel = "Weights"

    weights: Annotated[
        values.Weights | None,
        Flag("Start from these, or from hf:REPO[/FILE]. Default: models/model.pt.", "FILE", is_path=True),
    ] = None
    pretrained: Annotated[bool, Flag("Start from the bundle's weights.")] = True
    min_weights_match: Annotated[float, Gt(0), Le(1), Flag("Minimum share of the network loaded: 0.5.", "F")] = 0.5
    classes: Annotated[
        values.Classes, Flag("Other classes. N counts the background, names do not.", "auto|N|NAME,...")
    ] = None
    channels: Annotated[values.Channels, Flag("Other input channels. --classes implies auto.", "auto|N")] = None
    freeze: Annotated[Texts, Flag("Layers not to train, by glob. May repeat.", "PATTERN", repeats=True)] = ()
    freeze_epochs: Annotated[Count | None, Flag("Freeze for the first N epochs only.", "N")] = None

    def conflicts(self) -> Iterator[str]:
        if self.freeze_epochs and not self.freeze:
            yield "--freeze-epochs needs something to freeze. Add --freeze PATTERN."
        if self.weights and not self.pretrained:
            yield "--weights and --no-pretrained contradict each other. Drop one."


class StepSettings(Group):
    panel = "Steps and callbacks"

    callback: Annotated[
        values.Callbacks,
        Flag(
            "Or MODULE:CLASS, with any arguments as in 'a.py:Log(every=2)'. May repeat.", "FILE.py:CLASS", repeats=True
        ),
    ] = ()
    clip_grad: Annotated[Positive | None, Flag("Scale the gradient down to at most this norm.", "NORM")] = None
    ema: Annotated[Share | None, Flag("Validate and save a moving average of the weights.", "DECAY")] = None
    accumulate: Annotated[Count | None, Flag("Make one update from N batches.", "N")] = None
    substeps: Annotated[Count | None, Flag("Make N updates from each batch.", "N")] = None
    inputs: Annotated[Keys, Flag("The items of a batch that the network gets.", "KEY,...")] = ()
    outputs: Annotated[Keys, Flag("The outputs, by key or position, for the loss.", "KEY,...")] = ()
    truth: Annotated[Keys, Flag("The items of a batch that the loss gets.", "KEY,...")] = ()

    def conflicts(self) -> Iterator[str]:
        if (self.substeps or 1) > 1 and (self.accumulate or 1) > 1:
            yield "--substeps and --accumulate are opposites. Drop one."


class ComputeSettings(Group):
    panel = "Compute"

    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"],
        Flag("Default: the GPUs, else the CPU.", "auto|cpu|cuda|mps", resumable=True),
    ] = "auto"
    gpus: Annotated[
        values.Gpus, Flag("GPUs, counted within CUDA_VISIBLE_DEVICES. Default: all.", "0,1|all", resumable=True)
    ] = None
    procs: Annotated[Count | None, Flag("Train with N processes on the CPU.", "N", resumable=True)] = None
    speed: Annotated[
        Speed,
        Flag("Default: safe, the same mathematics up to rounding.", "off|safe|max", resumable=True),
    ] = "safe"
    workers: Annotated[
        Index | None, Flag("Loader workers of each process. They do not change the result.", "N", resumable=True)
    ] = None
    seed: Annotated[
        Index | None, Lt(2**32), Flag("Default: BT_SEED, else the bundle's, else 0.", "N", variable="BT_SEED")
    ] = None
    deterministic: Annotated[
        bool | None, Flag("Repeatable kernels. Default: BT_DETERMINISTIC.", variable="BT_DETERMINISTIC")
    ] = None
    amp: Annotated[bool | None, Flag("Mixed precision.", resumable=True)] = None
    amp_dtype: Annotated[
        Literal["float16", "bfloat16"] | None,
        Flag("The type for mixed precision. Implies --amp.", "float16|bfloat16", resumable=True),
    ] = None
    channels_last: Annotated[bool | None, Flag("Channels-last memory layout.")] = None
    non_blocking: Annotated[bool | None, Flag("Copy to the GPU in the background.")] = None

    def conflicts(self) -> Iterator[str]:
        if self.gpus and self.device in ("cpu", "mps"):
            yield f"--gpus needs CUDA, but --device is {self.device}. Drop one."
        if self.procs and (self.gpus or self.device in ("cuda", "mps")):
            yield "--procs counts CPU processes. Use it with --device cpu, or choose GPUs with --gpus."
        if self.amp_dtype and self.amp is False:
            yield "--amp-dtype and --no-amp contradict each other. Drop one."


class StoppingSettings(Group):
    panel = "Stopping"

    max_iterations: Annotated[Count | None, Flag("Finish after N steps in all.", "N", resumable=True)] = None
    patience: Annotated[
        Count | None, Flag("Finish after N validations without a better score.", "N", resumable=True)
    ] = None
    time_limit: Annotated[
        Seconds | None, Flag("Finish within this time. Without --epochs, also fill it.", "2h", unit="s", resumable=True)
    ] = None
    min_metric: Annotated[float | None, Flag("Exit with 3 if the best score is worse than X.", "X", resumable=True)] = (
        None
    )


class ClusterSettings(Group):
    panel = "Clusters"

    nodes: Annotated[Count, Flag("Machines. Run the same command on each.", "N", resumable=True)] = 1
    node_rank: Annotated[Index, Flag("This machine's number, from 0.", "K", resumable=True)] = 0
    rendezvous: Annotated[
        values.Address | None, Flag("Node 0's address, and a free port on it.", "HOST:PORT", resumable=True)
    ] = None
    rank_timeout: Annotated[
        Seconds, Flag("How long a rank may keep the others waiting.", "30m", unit="s", resumable=True)
    ] = 1800
    slurm: Annotated[bool, Flag("Write the plan and an sbatch script.")] = False

    def conflicts(self) -> Iterator[str]:
        if self.node_rank >= self.nodes:
            yield f"--node-rank counts from 0, so it must be below --nodes {self.nodes}."
        if self.rendezvous and (self.nodes == 1 or self.slurm):
            yield "--rendezvous is for several nodes without --slurm. Add --nodes N, or drop it."


class TrackingSettings(Group):
    panel = "Tracking"

    tracking: Annotated[Literal["mlflow"] | None, Flag("Also log the run to MLflow.", "mlflow")] = None
    tracking_uri: Annotated[str | None, Flag("Default: MLFLOW_TRACKING_URI, else SQLite.", "URI")] = None
    experiment: Annotated[str | None, Flag("MLflow's experiment. Default: the bundle.", "NAME")] = None
    run_name: Annotated[str | None, Flag("MLflow's run name. Default: the folder.", "NAME")] = None

    def conflicts(self) -> Iterator[str]:
        if (self.tracking_uri or self.experiment or self.run_name) and not self.tracking:
            yield "--tracking-uri, --experiment and --run-name belong to a tracker. Add --tracking mlflow."


class OutputSettings(Group):
    panel = "Output"

    checkpoint_every: Annotated[
        Count | None, Flag("Epochs between checkpoints. Default: 1, unless that is slow.", "N", resumable=True)
    ] = None
    out: Annotated[Location | None, Flag("The run folder. Default: runs/BUNDLE-TIMESTAMP.", "DIR", is_path=True)] = None


class AllGroups(
    OutputSettings,
    TrackingSettings,
    ClusterSettings,
    StoppingSettings,
    ComputeSettings,
    StepSettings,
    WeightSettings,
    BundleSettings,
    CaseSettings,
):
    """The groups side by side. Fields are collected from the last base to the first, so the cases come first."""

    def conflicts(self) -> Iterator[str]:
        for group in GROUPS:
            yield from group.conflicts(self)
        if self.nodes > 1 and not self.slurm and not (self.rendezvous and self.out):
            yield "--nodes needs --rendezvous HOST:PORT, and an --out folder that all nodes share."


GROUPS = [base for base in reversed(AllGroups.__bases__) if issubclass(base, Group)]
GROUP_OF = {name: group for group in GROUPS for name in get_annotations(group)}
# A field's `Flag` is the last item of its annotation.
FLAGS: dict[str, Flag] = {name: get_annotations(group)[name].__metadata__[-1] for name, group in GROUP_OF.items()}
RESUMABLE = tuple(name for name, declared in FLAGS.items() if declared.resumable)
