"""`bt check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.data.case import Profile, Spread


def check(
    context: typer.Context,
    bundle: Annotated[
        o.Text, typer.Argument(metavar="[BUNDLE]", help="Also check that this bundle takes them.", show_default=False)
    ] = None,
    data: Annotated[o.Texts, o.option(o.MAIN, "PATH", "A folder of scans, a JSON list or a table. May repeat.")] = None,
    val_split: Annotated[o.Text, o.option(o.CASES, "F", "Share to validate on: 0.2. 0: none.")] = None,
    val_data: Annotated[o.Texts, o.option(o.CASES, "PATH", "Separate cases to validate on.")] = None,
    fold: Annotated[o.Text, o.option(o.CASES, "K", "Check the split of fold K, counted from 0.")] = None,
    folds: Annotated[o.Text, o.option(o.CASES, "N", "The number of folds.")] = None,
    group_by: o.GroupBy = None,
    limit: o.Limit = None,
    images: o.Images = None,
    labels: o.Labels = None,
    label_map: o.LabelMap = None,
    align_labels: o.AlignLabels = None,
    classes: o.Classes = None,
    channels: o.Channels = None,
    seed: Annotated[o.Text, o.option(o.CASES, "N", "The seed of the split. Default: BT_SEED, else 0.")] = None,
    config: o.Config = None,
    set: o.Set = None,
    task: o.Task = None,
    id: o.Id = None,
    settings: Annotated[o.Text, o.option(o.BUNDLE, "FILE", "The options of `bt train` as YAML.")] = None,
    json: o.Json = False,
) -> None:
    """Read every case and name each fault, without training. Exits with 2 if there are errors.

    Example: bt check ./spleen --data scans/
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api
        from bundle_trainer.data.wording import lines, plural
        from bundle_trainer.errors import InputError

        try:
            result = api.check(bundle, settings, **o.given(context, "bundle", "settings", "json"))
        except InputError as error:
            error.details = {"cases": [], "findings": [{"severity": "error", "case": None, "message": str(error)}]}
            raise
        output.document(result.to_json())
        output.clear_progress()
        for severity, style in (("error", "red"), ("warning", "yellow")):
            for line in lines(result.findings, severity):
                output.results.print(f"{severity.capitalize()}: {line}", style=style)
        output.facts(_rows(result.profile), "Profile")
        errors = len(result.errors)
        counts = f"{plural(errors, 'error')}, {plural(len(result.findings) - errors, 'warning')}."
        output.say(counts if result.findings else "No faults found.", "red" if errors else "green")
    if errors:
        raise typer.Exit(InputError.exit_code)


def _rows(profile: "Profile") -> dict[str, object]:
    rows: dict[str, object] = {"Cases": f"{profile.train + profile.val}: {profile.train} train, {profile.val} validate"}
    if profile.groups:
        rows["Groups"] = profile.groups
    if profile.shape and (intensity := profile.intensity):
        rows["Channels"] = ", ".join(map(str, profile.channels))
        rows["Shape"] = _range(profile.shape)
        if profile.spacing:
            rows["Spacing (mm)"] = _range(profile.spacing)
        typical = " to ".join(f"{value:.5g}" for value in intensity.median)
        rows["Intensities"] = f"{intensity.least[0]:.5g} to {intensity.most[1]:.5g}; typically {typical}"
    total = sum(share.voxels or 0 for share in profile.classes)
    classes = [
        f"{share.value}{f' {share.name}' if share.name else ''}: in {share.cases:,} of the cases"
        + (f", {share.voxels:,} voxels ({share.voxels / total:.2%})" if share.voxels else "")
        for share in profile.classes
    ]
    return rows | {"Classes": classes[:20] + [f"and {len(classes) - 20} more"] * (len(classes) > 20)}


def _range(spread: "Spread") -> str:
    from bundle_trainer.data.wording import times

    least, median, most = times(spread.least), times(spread.median), times(spread.most)
    return median if least == most else f"{least} to {most}; median {median}"
