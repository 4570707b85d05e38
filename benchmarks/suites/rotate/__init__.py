"""QK norm and RoPE, with the store."""
