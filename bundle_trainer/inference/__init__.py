"""Use a trained model: predict with it and score it."""
