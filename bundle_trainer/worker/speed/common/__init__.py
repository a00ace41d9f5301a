"""Optimisations for any device."""
