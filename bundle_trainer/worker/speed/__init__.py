"""The optimisations of `--speed`. Each applies only where it recognises what it replaces."""
