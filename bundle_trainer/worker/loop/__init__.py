"""Follow the bundle's engines from the first step to the last."""
