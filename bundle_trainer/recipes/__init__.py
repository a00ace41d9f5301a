"""The bundles that `bt` writes."""
