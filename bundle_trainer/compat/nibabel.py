"""Change how nibabel opens files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nibabel.openers import ImageOpener

from bundle_trainer.compat.patching import replaced_item


def reading_gzip_with(open_for_reading: Callable[[str], Any]) -> AbstractContextManager[None]:
    """Within the block, nibabel reads `.gz` files through another library. It still writes them itself."""
    stock, arguments = ImageOpener.compress_ext_map[".gz"]

    def open_gzip(filename: str, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        return open_for_reading(filename) if mode == "rb" else stock(filename, mode, *args, **kwargs)

    return replaced_item(ImageOpener.compress_ext_map, ".gz", (open_gzip, arguments))
