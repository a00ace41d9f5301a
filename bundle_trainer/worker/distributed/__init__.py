"""Train with several ranks."""
