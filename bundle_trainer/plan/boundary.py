"""The pass behind `--boundary-loss`."""

from collections.abc import Iterator

from bundle_trainer.plan.draft import Change, Draft


def add_boundary_loss(draft: Draft) -> Iterator[Change]:
    yield from ()
