"""Each operation over many shapes, to find those at which it falls far below the ceiling."""
