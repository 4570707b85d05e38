"""Attention over several sets of keys, from the results for each."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_LARGEST = float(jnp.finfo(jnp.float32).max)


def merge_attention(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """The `(output, lse)` for the union of disjoint sets of keys, from the pair for each.

    The output has the first one's dtype, and lse is float32. A part whose lse is -inf counts for
    nothing, whatever its output holds. Give any sinks to one part only.
    """
    outputs, lses = _checked(parts)
    top = functools.reduce(jnp.maximum, lses)
    # A finite base makes no NaN, even in passing, where there is nothing to see.
    base = jnp.clip(top, -_LARGEST, _LARGEST)
    weights = [jnp.exp(jnp.minimum(x - base, 1)) for x in lses]  # The cap is for an infinite sink.
    total = functools.reduce(operator.add, weights)
    divisor = jnp.where(total == 0, 1, total)
    wide = jnp.float64 if outputs[0].dtype == jnp.float64 else jnp.float32
    shares = (
        jnp.where((lse == -jnp.inf)[..., None], 0, x.astype(wide))
        * (weight / divisor)[..., None].astype(wide)
        for x, lse, weight in zip(outputs, lses, weights)
    )
    return functools.reduce(operator.add, shares).astype(outputs[0].dtype), top + jnp.log(divisor)


def _checked(
    parts: tuple[tuple[ArrayLike, ArrayLike], ...],
) -> tuple[list[jax.Array], list[jax.Array]]:
    is_pair = (
        isinstance(x, tuple | list) and len(x) == 2 and not isinstance(x[0], tuple) for x in parts
    )
    if not parts or not all(is_pair):
        raise TypeError(
            "each argument must be a pair (output, lse), as attend gives with return_lse=True; "
            "pass a list of them as *parts"
        )
    outputs, lses = ([jnp.asarray(x) for x in side] for side in zip(*parts))
    for at, (output, lse) in enumerate(zip(outputs, lses)):
        if not jnp.issubdtype(output.dtype, jnp.floating):
            raise TypeError(f"parts[{at}]'s output must be floats, got {output.dtype}; cast it")
        if not output.ndim or output.shape != outputs[0].shape or lse.shape != output.shape[:-1]:
            raise ValueError(
                f"every output must have one shape, and every lse that shape without its last "
                f"axis; parts[0]'s output is {outputs[0].shape}, and parts[{at}] has "
                f"{output.shape} and {lse.shape}"
            )
    return outputs, [lse.astype(jnp.float32) for lse in lses]
