"""Copies that keep the bytes: within a cache, between caches, and to and from the host."""
