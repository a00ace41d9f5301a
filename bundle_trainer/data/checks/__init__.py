"""Read each case, and judge it."""
