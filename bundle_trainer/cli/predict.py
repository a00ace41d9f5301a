"""`bt predict`."""

from typing import Annotated, Any

from bundle_trainer.cli import options as o

_MOST_NAMED = 10
_REWORDED = {
    "images": "Once for each channel, in the model's order. Needed only where the names do not tell them.",
    "weights": o.OTHER_WEIGHTS,
    "speed": o.PLAIN_SPEED,
}


@o.takes_settings("predict", reworded=_REWORDED)
def predict(
    target: o.Target,
    out: Annotated[str, o.option("DIR", "Where the masks, or the table, go. Required.")],
    paths: Annotated[list[str] | None, o.argument("IMAGES...", "Files, folders or lists of cases.")] = None,
    format: Annotated[
        str | None, o.option("NAME", "Of masks: nifti, seg.nrrd, dicom-seg or rtstruct. Default: as the image.")
    ] = None,
    probabilities: Annotated[bool, o.switch("--probabilities", "Also save each class's, beside the mask.")] = False,
    objects: Annotated[bool, o.switch("--objects", "Also list each lesion or object, in objects.csv.")] = False,
    split: Annotated[
        str | None, o.option("train|val|test|unlabelled", "Only this part of the data, or its scans without a mask.")
    ] = None,
    out_of_fold: Annotated[
        bool, o.switch("--out-of-fold", "In place of IMAGES: each fold predicts its own validation cases.")
    ] = False,
    mirror: o.Mirror = False,
    overwrite: Annotated[bool, o.switch("--overwrite", "Replace what another model or image has given.")] = False,
    force: o.Force = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Predict on each image's own grid. Exits with 2 if an image fails, after doing all the others.

    Example: bt predict runs/spleen-20260101-120000 new_scans/ --out masks
    """
    from bundle_trainer.cli.output import Output
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    begin = suit_process(
        target, lambda: Settings.gather(device=options.get("device"), speed=options.get("speed")), predicts=True
    )
    with Output(json) as output:
        begin()
        from dataclasses import asdict

        from bundle_trainer import api
        from bundle_trainer.errors import InputError
        from bundle_trainer.wording import plural

        modalities = options.pop("images", ())
        written: dict[str, Any] = {"format": format, "probabilities": probabilities, "overwrite": overwrite}
        options |= {"out_of_fold": out_of_fold, "force": force, "objects": objects}
        result = api.predict(
            target, paths or (), out=out, modalities=modalities, split=split, mirror=mirror, **written, **options
        )
        output.document(asdict(result))
        output.clear_progress()
        has_cases = result.done or result.failed or result.kept
        told = (
            f"Predicted {plural(len(result.done), 'image')}"
            if has_cases
            else f"Wrote {plural(len(result.files), 'file')}"
        )
        told += f", and kept {len(result.kept):,} from before" if result.kept else ""
        output.results.print(f"{told}: {result.folder}")
        if doubtful := [f"{name} ({value:.3g})" for name, value in result.disagreement.items() if value][:5]:
            output.results.print(f"The folds disagree most on {', '.join(doubtful)}. Look at those first.")
        if flagged := sorted(result.flags, key=lambda name: result.confidence.get(name, 0)):
            output.results.print(f"{plural(len(flagged), 'case')} flagged. Look at these first:")
            for name in flagged[:_MOST_NAMED]:
                sure = f" (confidence {result.confidence[name]:.2f})" if name in result.confidence else ""
                output.results.print(f"  {name}{sure}: {result.flags[name][0]}")
        elif least := [f"{name} ({value:.2f})" for name, value in result.confidence.items()][:3]:
            output.results.print(f"No case is flagged. The confidence is lowest for {', '.join(least)}.")
        if result.to_correct:
            output.results.print(f"Correct these first, as doubtful and varied: {', '.join(result.to_correct)}.")
        if result.failed:
            names = ", ".join(list(result.failed)[:_MOST_NAMED])
            if len(result.failed) > _MOST_NAMED:
                names += ", ..."
            raise InputError(f"{plural(len(result.failed), 'image')} failed, for the reasons above: {names}")
