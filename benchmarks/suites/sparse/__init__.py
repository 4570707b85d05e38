"""The hot buffer."""
