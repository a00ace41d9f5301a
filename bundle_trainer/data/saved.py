"""What a run keeps about its cases in `findings.json`, beside their fields in `split.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from bundle_trainer.data.case import Case, Finding, Profile, Split


def describe(split: Split) -> dict[str, Any]:
    """Return the content of `findings.json`. `train` and `val` are in the order of `split.json`."""
    return {
        "findings": [asdict(finding) for finding in split.findings],
        "profile": split.profile and asdict(split.profile),
        "classes": dict(split.classes),
        "segments": dict(split.segments),
        "fits_patch": split.fits_patch,
        "trained_contents": list(split.trained_contents),
        "validated_contents": dict(split.validated_contents),
        "unlabelled_contents": list(split.unlabelled_contents),
        "grouped_by": split.grouped_by,
        "skipped": [asdict(finding) for finding in split.skipped],
        "label_kind": split.label_kind,
        "columns": list(split.columns),
        "has_named_labels": split.has_named_labels,
        **({"slice_step": split.slice_step} if split.slice_step else {}),
        **{side: list(map(_named, cases)) for side, cases in split.sides.items()},
    }


def _named(case: Case) -> dict[str, Any]:
    return {"name": case.name, "group": case.group} | ({"stack": case.stack} if case.stack else {})


def restore(fields: Mapping[str, Sequence[Mapping[str, Any]]], described: Mapping[str, Any]) -> Split:
    """Return the split that was planned. Cases that the bundle found for itself are left out."""
    train, val, unlabelled = (
        tuple(
            Case(one["name"], own, one["group"], stack=one.get("stack"))
            for one, own in zip(described.get(side, ()), fields.get(side, ()), strict=False)
        )
        for side in ("train", "val", "unlabelled")
    )
    return Split(
        train,
        val,
        findings=tuple(Finding(**finding) for finding in described["findings"]),
        classes={int(value): name for value, name in described["classes"].items()},
        segments=described["segments"],
        fits_patch=described["fits_patch"],
        profile=TypeAdapter(Profile | None).validate_python(described["profile"]),
        trained_contents=tuple(described.get("trained_contents", ())),
        validated_contents=described.get("validated_contents", {}),
        unlabelled_contents=tuple(described.get("unlabelled_contents", ())),
        grouped_by=described.get("grouped_by"),
        skipped=tuple(Finding(**finding) for finding in described.get("skipped", ())),
        label_kind=described.get("label_kind"),
        columns=tuple(described.get("columns", ())),
        has_named_labels=described.get("has_named_labels", False),
        unlabelled=unlabelled,
        slice_step=described.get("slice_step", 0),
    )
