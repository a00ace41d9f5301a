"""Optimisations for the CPU."""
