"""Cases: reading, checking and splitting them."""

from bundle_trainer.data.gather import gather_split
from bundle_trainer.data.names import case_files

__all__ = ["case_files", "gather_split"]
