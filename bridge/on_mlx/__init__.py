"""The engine's models as ComfyUI's MODEL and CLIP."""
