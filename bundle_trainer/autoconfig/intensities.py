"""Choose how each channel's intensities are scaled."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.autoconfig.cohort import Channel, Cohort
from bundle_trainer.autoconfig.recipe import Choice


def window_of(channel: Channel) -> list[float] | None:
    """Return the range to keep of a channel whose values mean the same in every scan.

    It reaches a little beyond the labelled voxels, or their brightest would look like all that is brighter.
    """
    if channel.kind == "colour":
        return [0, 255]
    if channel.kind != "ct" or not channel.foreground or channel.foreground[0] == channel.foreground[1]:
        return None
    low, high = channel.foreground
    return [float(f"{end:.3g}") for end in (low - (high - low) / 10, high + (high - low) / 10)]


def choose_scaling(cohort: Cohort) -> Choice:
    """MONAI's own transform serves where all channels share a window."""
    is_cropped = cohort.filled is not None
    rules, reasons = zip(*(_rule(channel, is_cropped) for channel in cohort.channels), strict=True)
    if len(set(reasons)) == 1:
        reason = reasons[0][0].upper() + reasons[0][1:]
    else:
        reason = " ".join(f"For {each.name}, {text}" for each, text in zip(cohort.channels, reasons, strict=True))
    values: dict[str, Any] = {"channel_rules": list(rules)}
    if all(rule == rules[0] for rule in rules) and (window := window_of(cohort.channels[0])):
        values = {"window": window}
    return Choice("Intensities", reason, {"in_channels": len(rules), **values}, scaling_in_short(rules))


def scaling_in_short(rules: Sequence[Mapping[str, Any]]) -> str:
    told = list(map(_in_short, rules))
    return told[0] if len(set(told)) == 1 else "; ".join(told)


def _in_short(rule: Mapping[str, Any]) -> str:
    if "low" in rule:
        return f"window [{rule['low']:g}, {rule['high']:g}]"
    return "as they are" if "fixed" in rule else "z-score per image"


def _rule(channel: Channel, is_cropped: bool) -> tuple[dict[str, Any], str]:
    if window := window_of(channel):
        low, high = window
        reason = (
            f"values look like CT's, so they get the window [{low:g}, {high:g}], around 99% of the labelled voxels."
        )
        if channel.kind == "colour":
            reason = "colours keep one scale for all pictures, since a stain's or a tissue's colour tells what it is."
        return {"low": low, "high": high}, reason
    if channel.kind == "scores":
        return {"fixed": True}, "values are small and signed, as in a z-score map, so they stay as they are."
    rule = {"nonzero": True} if is_cropped else {}
    zeros = ", without its zeros" if is_cropped else ""
    if channel.kind == "pet":
        return rule | {"root": True}, f"a square root compresses PET uptake, and each scan is then standardised{zeros}."
    return rule, f"values are not CT's and so have no fixed scale: each scan is standardised by its own body{zeros}."
