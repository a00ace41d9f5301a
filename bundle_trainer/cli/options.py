"""The options that commands share. Values stay text here, so that `Settings` alone decides what is valid."""

from typing import Annotated, Any

import typer

MAIN, CASES, BUNDLE, WEIGHTS = "Most used", "Cases", "The bundle", "Weights"
COMPUTE, CLUSTERS, STOPPING, OUTPUT = "Compute", "Clusters", "Stopping", "Output"
STEPS = "Steps and callbacks"


def option(panel: str, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


def given(context: typer.Context, *own: str) -> dict[str, Any]:
    """Return the options that the user typed, apart from those that the command handles itself."""
    return {name: value for name, value in context.params.items() if name not in own and value not in (None, (), [])}


Text = str | None
Texts = list[str] | None
Switch = bool | None

BundleFolder = Annotated[str, typer.Argument(metavar="BUNDLE", help="The bundle's folder.", show_default=False)]
Json = Annotated[bool, option(OUTPUT, None, "Print one JSON document on standard output.", "--json")]

Data = Annotated[Texts, option(MAIN, "PATH", "The cases. May repeat. Without it, the bundle's own data stands.")]
Epochs = Annotated[Text, option(MAIN, "N", "Epochs to train. Schedules follow.")]
BatchSize = Annotated[Text, option(MAIN, "N", "Cases in a batch, on each device.")]
Gpus = Annotated[Text, option(MAIN, "0,1|all", "GPUs, counted within CUDA_VISIBLE_DEVICES. Default: all.")]
TimeLimit = Annotated[Text, option(MAIN, "2h", "Finish within this time. Without --epochs, also fill it.")]

GroupBy = Annotated[Text, option(CASES, "FIELD|REGEX", "Keep a patient on one side. A regex reads the file name.")]
Limit = Annotated[Text, option(CASES, "N", "Train on only N cases, for a smoke test.")]
Images = Annotated[Texts, option(CASES, "COLUMN|GLOB", "Where the images are. Repeat it for each modality.")]
Labels = Annotated[Text, option(CASES, "COLUMN|GLOB", "Where the masks or classes are.")]
LabelMap = Annotated[Text, option(CASES, "255=1,4=3", "Change label values as they are loaded.")]
AlignLabels = Annotated[Switch, option(CASES, None, "Resample each mask onto its image.", "--align-labels")]

Config = Annotated[Texts, option(BUNDLE, "FILE", "Another config than train.json. Repeat it to merge several.")]
Set = Annotated[Texts, option(BUNDLE, "ID=VALUE", "Set any id of the config. May repeat.")]
Id = Annotated[Texts, option(BUNDLE, "PART=ID", "Name a part that was not found, as in trainer=my#trainer.")]

Task = Annotated[
    Text,
    option(
        BUNDLE,
        "NAME",
        "segmentation, exclusive-segmentation, overlapping-segmentation, classification or unknown. Default: a guess.",
    ),
]
Classes = Annotated[Text, option(WEIGHTS, "auto|N|NAME,...", "Other classes. N counts the background, names do not.")]
Channels = Annotated[Text, option(WEIGHTS, "auto|N", "Other input channels. --classes implies auto.")]
Target = Annotated[
    str, typer.Argument(metavar="RUN_OR_BUNDLE", help="A run, a cross-validation or a bundle.", show_default=False)
]
RunFolder = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder.", show_default=False)]
Mirror = Annotated[bool, option(MAIN, None, "Average over all flips. Not for left and right classes.", "--mirror")]
BundleWeights = Annotated[Text, option(BUNDLE, "FILE", "Other weights than the bundle's models/model.pt.")]

Callback = Annotated[
    Texts, option(STEPS, "FILE.py:CLASS", "Or MODULE:CLASS, with any arguments as in 'a.py:Log(every=2)'. May repeat.")
]

Device = Annotated[Text, option(COMPUTE, "auto|cpu|cuda|mps", "Default: the GPUs, else the CPU.")]
Procs = Annotated[Text, option(COMPUTE, "N", "Train with N processes on the CPU.")]
Workers = Annotated[Text, option(COMPUTE, "N", "Loader workers of each process. They do not change the result.")]
Amp = Annotated[Switch, option(COMPUTE, None, "Mixed precision.", "--amp/--no-amp")]
AmpDtype = Annotated[Text, option(COMPUTE, "float16|bfloat16", "The type for mixed precision. Implies --amp.")]

Nodes = Annotated[Text, option(CLUSTERS, "N", "Machines. Run the same command on each.")]
NodeRank = Annotated[Text, option(CLUSTERS, "K", "This machine's number, from 0.")]
Rendezvous = Annotated[Text, option(CLUSTERS, "HOST:PORT", "Node 0's address, and a free port on it.")]
RankTimeout = Annotated[Text, option(CLUSTERS, "30m", "How long a rank may keep the others waiting.")]

MaxIterations = Annotated[Text, option(STOPPING, "N", "Finish after N steps in all.")]
Patience = Annotated[Text, option(STOPPING, "N", "Finish after N validations without a better score.")]
MinMetric = Annotated[Text, option(STOPPING, "X", "Exit with 3 if the best score is worse than X.")]
CheckpointEvery = Annotated[Text, option(OUTPUT, "N", "Epochs between checkpoints. Default: 1, unless that is slow.")]
