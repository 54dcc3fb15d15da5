"""FLUX.2 klein: double-stream blocks, then single-stream blocks."""
