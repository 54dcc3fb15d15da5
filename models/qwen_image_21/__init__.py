"""Qwen-Image 2.1: a causal prefix of text and references, then the picture."""
