"""The pass that decides how many updates a batch makes."""

from collections.abc import Iterator

from bundle_trainer.plan.draft import Change, Draft


def set_updates(draft: Draft) -> Iterator[Change]:
    yield from ()
