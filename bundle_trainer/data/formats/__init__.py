"""Read the files that hold voxels, masks and tables."""
