"""What a bundle may name as a `_target_`."""
