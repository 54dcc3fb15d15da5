"""Krea 2: one stack of blocks, after a small model that fuses twelve of the encoder's layers."""
