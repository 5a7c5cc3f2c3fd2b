"""What measures the cache: `check`, `eval` and `bench`. The cache and the servers never import this package."""
