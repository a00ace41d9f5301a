"""The code of this bundle. It needs only MONAI, torch and SciPy."""
