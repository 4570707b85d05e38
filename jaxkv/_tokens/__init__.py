"""Storing and loading tokens, with any cast or quantization."""
