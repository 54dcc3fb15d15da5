"""From file names and settings to MODEL, CLIP and VAE."""
