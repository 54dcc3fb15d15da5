"""Makes the files in workflows/ from short definitions and the node schemas of a running ComfyUI."""
