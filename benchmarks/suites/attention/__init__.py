"""Attention, alone and in a model's step."""
