"""The same work without jaxkv."""
