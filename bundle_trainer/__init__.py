"""Train and fine-tune any MONAI bundle on your own scans."""

__version__ = "0.1.0"
