"""The channels of an image: naming them from the training cases, and finding them again in new ones."""
