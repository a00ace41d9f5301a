"""Optimisations for CUDA."""
