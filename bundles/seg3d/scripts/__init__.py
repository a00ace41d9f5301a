"""The code of this bundle."""
