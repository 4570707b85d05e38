"""The allocator inside `jit`."""
