"""The benchmark. `__main__` lists its groups of rows; docs/performance.md explains them."""
