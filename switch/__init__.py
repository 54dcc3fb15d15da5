"""The setting "Run stock loaders on MLX": a queued graph gets the pack's loaders in place of the stock ones."""
