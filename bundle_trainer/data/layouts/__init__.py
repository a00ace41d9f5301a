"""Find cases in folders, lists and tables."""
