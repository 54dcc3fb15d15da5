"""The self-check: whether MLX computes correctly on this machine. Every file but this one loads MLX."""
