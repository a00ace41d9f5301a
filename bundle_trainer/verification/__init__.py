"""Run a bundle's own code on a real case, where reading its config can only suggest what it does."""
