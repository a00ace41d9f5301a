"""Use a model: prove it, predict with it, score it and export it."""
