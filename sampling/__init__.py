"""Sigmas, samplers and defaults for each model variant."""
