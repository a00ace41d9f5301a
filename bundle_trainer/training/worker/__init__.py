"""The worker, and all that lives inside it."""
