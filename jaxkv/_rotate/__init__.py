"""QK norm and RoPE, in one pass with the store."""
