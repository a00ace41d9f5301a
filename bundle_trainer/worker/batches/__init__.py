"""Serve the engines their batches, as a function of the seed and the step."""
