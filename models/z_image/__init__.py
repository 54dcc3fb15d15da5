"""Z-Image: one stack of blocks over caption and picture."""
