"""Qwen-Image 2.1's RGBA VAE."""
