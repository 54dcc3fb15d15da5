"""Qwen-Image and Qwen-Image-Edit: text and picture keep their own weights in every block, and attend together."""
