"""How a plan becomes a JAX primitive and an XLA custom call."""
