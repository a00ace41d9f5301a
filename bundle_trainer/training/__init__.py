"""Plan a run, start it and train it; and the same for a cross-validation or a sweep."""
