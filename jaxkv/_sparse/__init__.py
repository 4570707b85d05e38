"""The indexer that selects tokens of a long context, and the buffer that keeps them at hand."""
