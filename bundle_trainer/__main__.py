"""`python -m bundle_trainer` is `bt`."""

from bundle_trainer.cli import main

main()
