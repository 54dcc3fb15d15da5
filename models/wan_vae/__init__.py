"""Wan 2.1's VAE, for single pictures."""
