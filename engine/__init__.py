"""The MLX models. Only this folder imports MLX, and it never imports ComfyUI."""
