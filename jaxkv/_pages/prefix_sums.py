"""Prefix sums in few kernel launches.

On a GPU, XLA turns `jnp.cumsum` into a tree of fan-out 16, with a launch for each level. These do
more arithmetic in fewer levels.
"""

import jax
import jax.numpy as jnp

from jaxkv._pages.state import iota

_FAN_OUT = 256
_WORD_BITS = 32


def inclusive(values: jax.Array) -> jax.Array:
    """`cumsum` of int32 `[n]`."""
    groups = _groups(values, min(len(values), _FAN_OUT))
    places = iota(groups.shape[1])
    so_far = (places[None] <= places[:, None])[None]
    sums = jnp.where(so_far, groups[:, None], 0).sum(-1, dtype=jnp.int32)
    if len(groups) > 1:
        totals = sums[:, -1]
        sums += (inclusive(totals) - totals)[:, None]
    return sums.ravel()[: len(values)]


def ranks(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many of the booleans `[n]` are set before each, and how many in all."""
    bits = (jnp.uint32(1) << jnp.arange(_WORD_BITS, dtype=jnp.uint32))[None]
    words = jnp.where(_groups(flags, _WORD_BITS), bits, 0).sum(-1, dtype=jnp.uint32)
    ends = inclusive(_count_bits(words))
    before = ends[:, None] - _count_bits(words[:, None] & ~(bits - 1))
    return before.ravel()[: len(flags)], ends[-1]


def _groups(values: jax.Array, size: int) -> jax.Array:
    return jnp.pad(values, (0, -len(values) % size)).reshape(-1, size)


def _count_bits(words: jax.Array) -> jax.Array:
    return jax.lax.population_count(words).astype(jnp.int32)
