"""The VAEs of the Flux models, which ComfyUI runs."""
