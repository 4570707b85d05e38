"""New hot buffers, and each request's row of one. All of it is plain JAX."""

import jax
import jax.numpy as jnp

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices
from jaxkv._sparse.hot import HotBuffer, expect_hot, expect_rows, state_shape
from jaxkv._xla.sharding import replicated


def hot_buffer(slots: Indices, *, num_layers: int | None = None) -> HotBuffer:
    """A fresh hot buffer over the device slots `[R, N + 1]`, with position p in entry p.

    Args:
        num_layers: For layers that each make their own selection.
    """
    slots = arguments.indices("slots", slots)
    layers = () if num_layers is None else (arguments.count("num_layers", num_layers),)
    shape = (*layers, *state_shape("slots", slots))
    # Both follow the sharding of `slots`, and are arrays of their own so that both can be donated.
    zeros = jnp.broadcast_to(slots[:, 1:] * 0, shape)
    tokens, lru = (zeros + jnp.broadcast_to(_count(shape[-1]), shape) for _ in range(2))
    return HotBuffer(tokens, lru, slots)


def reset(hot: HotBuffer, requests: Indices, lengths: Indices) -> HotBuffer:
    """Readies those requests, in all layers, for new sequences with prompts of these lengths.

    With a length of at most N the row is fresh, and the caller stores position p in entry p.
    Otherwise it is empty. A negative or too large request is skipped.
    """
    hot = expect_hot(hot)
    lengths, ids, live = _request_ids(hot, lengths, requests, writes=True)
    count = _count(hot.tokens.shape[-1])
    held = jnp.where(lengths[:, None] <= len(count), count[None], -1)

    def set_rows(state: jax.Array, rows: jax.Array, ids: jax.Array, live: jax.Array) -> jax.Array:
        # A minimum and then a maximum set a live row, and leave the one that padding names alone.
        limits, rows = jnp.iinfo(state.dtype), rows.astype(state.dtype)
        upper, lower = (jnp.where(live[:, None], rows, x) for x in (limits.max, limits.min))
        return state.at[..., ids, :].min(upper).at[..., ids, :].max(lower)

    def put(state: jax.Array, rows: jax.Array) -> jax.Array:
        sharding = jax.typeof(state).sharding
        if not any(sharding.spec):
            return set_rows(state, rows, ids, live)
        # In JAX 0.10.0, `min` and `max` take no `out_sharding` of their own.
        return jax.sharding.auto_axes(set_rows, out_sharding=sharding)(state, rows, ids, live)

    return hot._replace(tokens=put(hot.tokens, held), lru=put(hot.lru, count[None]))


def newest_slots(hot: HotBuffer, lengths: Indices, *, requests: Indices | None = None) -> jax.Array:
    """Where to store each row's newest token, which `lengths` counts; -1 for a padded row."""
    hot = expect_hot(hot)
    lengths, ids, live = _request_ids(hot, lengths, requests, writes=False)
    entries = lengths.clip(1, hot.slots.shape[1]) - 1
    slots = replicated(hot.slots)[ids, entries]
    return jnp.where(live & (lengths > 0) & (slots >= 0), slots, -1)


def _request_ids(
    hot: HotBuffer, lengths: Indices, requests: Indices | None, *, writes: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The lengths, the requests, and which rows are live.

    Padded rows name request 0, as `checkify.index_checks` reports any index that is out of range,
    also one that JAX is told to drop.
    """
    lengths, requests = expect_rows(hot, lengths, requests, writes=writes)
    ids = _count(len(lengths)) if requests is None else replicated(requests)
    live = (ids >= 0) & (ids < len(hot.slots))
    return replicated(lengths), jnp.where(live, ids, 0), live


def _count(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)
