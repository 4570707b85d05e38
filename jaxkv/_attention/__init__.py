"""Attention over the pages of a cache."""
