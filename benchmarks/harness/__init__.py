"""Timing, inputs, ceilings and results, for every suite."""
