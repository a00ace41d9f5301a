"""The cache of deterministic transforms, shared by runs, folds and ranks."""
