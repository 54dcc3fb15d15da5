"""FLUX 3 klein: each stream has its own first blocks, and then all share the rest."""
