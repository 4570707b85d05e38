"""What a cache is: its spec, its arrays, and where each of their bytes lies."""
