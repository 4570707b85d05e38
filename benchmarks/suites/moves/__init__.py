"""Copies and transfers."""
