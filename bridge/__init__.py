"""Models as ComfyUI's MODEL, CLIP and VAE, on either engine."""
