"""Stores and loads."""
