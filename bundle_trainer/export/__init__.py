"""Turn a run or a cross-validation into a bundle."""
