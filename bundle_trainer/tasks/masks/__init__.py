"""The work of segmentation: deciding on masks, placing, scoring and writing them."""
