"""Scores per case and class, their means, and pictures of telling cases."""
