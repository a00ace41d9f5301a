"""Score models and folders of masks, and compare them."""
