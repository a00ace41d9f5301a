"""Plan a segmentation bundle from a cohort and a budget, and write it."""
