"""The names by which a run's `config.json` calls the worker. They are part of the run's format, and never change."""
