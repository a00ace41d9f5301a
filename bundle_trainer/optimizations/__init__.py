"""Quicker ways to the results of MONAI and torch, which training and prediction share."""
