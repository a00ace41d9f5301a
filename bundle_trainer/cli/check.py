"""`bt check`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.data.case import ColumnProfile, Profile, Spread

_MOST_CLASSES = 20


@o.takes_settings(
    "check",
    most_used=("data",),
    reworded={
        "data": "A folder of scans, a JSON list or a table. May repeat.",
        "fold": "Check the split of fold K, counted from 0.",
        "folds": "The number of folds.",
        "seed": "The run's seed, which the split follows. Default: BT_SEED, else 0.",
    },
)
def check(
    bundle: Annotated[str | None, o.argument("[BUNDLE]", "Also check that this bundle takes them.")] = None,
    settings: o.SettingsFile = None,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Read every case and name each fault, without training. Exits with 2 if there are errors.

    Example: bt check ./spleen --data scans/
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api
        from bundle_trainer.data.case import finding_lines
        from bundle_trainer.errors import InputError
        from bundle_trainer.wording import plural

        try:
            result = api.check(bundle, settings, **options)
        except InputError as error:
            error.details = {"cases": [], "findings": [{"severity": "error", "case": None, "message": str(error)}]}
            raise
        output.document(result.to_json())
        output.clear_progress()
        for severity, style in (("error", "red"), ("warning", "yellow")):
            for line in finding_lines(result.findings, severity):
                output.results.print(f"{severity.capitalize()}: {line}", style=style)
        for note in result.split.notes:
            output.results.print(note)
        output.facts(_rows(result.profile, result.split.grouped_by), "Profile")
        errors = len(result.errors)
        counts = f"{plural(errors, 'error')}, {plural(len(result.findings) - errors, 'warning')}."
        output.say(counts if result.findings else "No faults found.", "red" if errors else "green")
    if errors:
        raise typer.Exit(InputError.exit_code)


def _rows(profile: "Profile", grouped_by: str | None) -> dict[str, object]:
    rows: dict[str, object] = {"Cases": f"{profile.train + profile.val}: {profile.train} train, {profile.val} validate"}
    if profile.groups:
        rows["Groups"] = (
            f"{profile.groups}, by {grouped_by}. --group-by none turns that off" if grouped_by else profile.groups
        )
    if profile.shape and (intensity := profile.intensity):
        rows["Channels"] = ", ".join(map(str, profile.channels))
        rows["Shape"] = _range(profile.shape)
        if profile.spacing:
            rows["Spacing (mm)"] = _range(profile.spacing)
        typical = " to ".join(f"{value:.5g}" for value in intensity.median)
        rows["Intensities"] = f"{intensity.least[0]:.5g} to {intensity.most[1]:.5g}; typically {typical}"
    if profile.columns:
        return rows | {"Labels": list(map(_column, profile.columns))}
    total = sum(share.voxels or 0 for share in profile.classes)
    classes = [
        f"{share.value}{f' {share.name}' if share.name else ''}: in {share.cases:,} of the cases"
        + (f", {share.voxels:,} voxels ({share.voxels / total:.2%})" if share.voxels else "")
        for share in profile.classes
    ]
    if len(classes) > _MOST_CLASSES:
        classes[_MOST_CLASSES:] = [f"and {len(classes) - _MOST_CLASSES} more"]
    return rows | {"Classes": classes}


def _column(column: "ColumnProfile") -> str:
    if {column.least, column.most} <= {0, 1}:
        return f"{column.name}: 1 in {round(column.mean * column.known):,} of the {column.known:,} labelled cases"
    return f"{column.name}: {column.least:.5g} to {column.most:.5g}; mean {column.mean:.5g}"


def _range(spread: "Spread") -> str:
    from bundle_trainer.wording import times

    least, median, most = times(spread.least), times(spread.median), times(spread.most)
    return median if least == most else f"{least} to {most}; median {median}"
