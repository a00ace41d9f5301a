"""`bt cache`."""

from dataclasses import asdict
from typing import Annotated

from bundle_trainer.cli import options as o


def cache(clear: Annotated[bool, o.switch("--clear", "Delete all of it.")] = False, json: o.Json = False) -> None:
    """Show or clear the cache of transformed cases. BT_CACHE_DIR moves it, and BT_CACHE_LIMIT caps it.

    Example: bt cache --clear
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from rich.filesize import decimal

        from bundle_trainer import api

        use = api.cache(clear=clear)
        output.document(asdict(use))
        output.facts(
            {"Folder": use.folder, "Entries": use.entries, "Size": decimal(use.size), "Limit": decimal(use.limit)}
        )
