"""The block allocator that runs inside `jit`."""
