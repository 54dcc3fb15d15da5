"""Models as ComfyUI's MODEL, CLIP and VAE, on either engine. It is handed a family's parts, and looks none up."""
