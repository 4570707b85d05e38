"""Sparse attention's hot buffer: a long context stays in host memory, its recent picks on the GPU.

Each of R requests owns N + 1 slots of a device cache: N entries under LRU, and entry N for the
newest token. A decode step is:

    cache = jaxkv.store(cache, sparse.newest_slots(hot, lengths), latents)
    cache, hot, slots = sparse.swap_in(host, cache, hot, selected, lengths, host_slots)
    tokens = jaxkv.load(cache, slots)

The caller also keeps every token but the newest in the host cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._cache import arguments as _arguments
from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache, on_host
from jaxkv._moves.transfer import Side, trip
from jaxkv._sparse import hot as _hot
from jaxkv._sparse import plan as _plan
from jaxkv._sparse.hot import HotBuffer, expect_hot
from jaxkv._xla import checks as _checks
from jaxkv._xla.primitive import Operation
from jaxkv._xla.sharding import whole

__all__ = [
    "HotBuffer",
    "Resolved",
    "SwappedIn",
    "hot_buffer",
    "newest_slots",
    "reset",
    "resolve",
    "swap_in",
]

_resolve, _swap_in = Operation(_plan.resolve), Operation(_plan.swap_in)


class SwappedIn(NamedTuple):
    cache: Cache
    hot: HotBuffer
    slots: jax.Array


class Resolved(NamedTuple):
    hot: HotBuffer
    slots: jax.Array
    src_slots: jax.Array
    dst_slots: jax.Array


def hot_buffer(slots: Indices, *, num_layers: int | None = None) -> HotBuffer:
    """A fresh hot buffer over the device slots `[R, N + 1]`, with position p in entry p.

    Args:
        num_layers: For layers that each make their own selection.
    """
    slots = _arguments.indices("slots", slots)
    layers = () if num_layers is None else (_arguments.count("num_layers", num_layers),)
    shape = (*layers, *_hot.state_shape("slots", slots))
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
    lengths, ids = _request_ids(hot, lengths, requests, writes=True)
    count = _count(hot.tokens.shape[-1])
    held = jnp.where(lengths[:, None] <= len(count), count[None], -1)

    def put(state: jax.Array, rows: jax.Array) -> jax.Array:
        sharding = jax.typeof(state).sharding
        split = sharding if any(sharding.spec) else None
        return state.at[..., ids, :].set(rows.astype(state.dtype), mode="drop", out_sharding=split)

    return hot._replace(tokens=put(hot.tokens, held), lru=put(hot.lru, count))


def newest_slots(hot: HotBuffer, lengths: Indices, *, requests: Indices | None = None) -> jax.Array:
    """Where to store each row's newest token, which `lengths` counts; -1 for a padded row."""
    hot = expect_hot(hot)
    lengths, ids = _request_ids(hot, lengths, requests, writes=False)
    entries = lengths.clip(1, hot.slots.shape[1]) - 1
    slots = whole(hot.slots).at[ids, entries].get(mode="fill", fill_value=-1)
    return jnp.where((lengths > 0) & (slots >= 0), slots, -1)


def swap_in(
    host: Cache,
    cache: Cache,
    hot: HotBuffer,
    selected: Indices,
    lengths: Indices,
    host_slots: Indices,
    *,
    requests: Indices | None = None,
    group_size: int = 1,
    layer: Layer | None = None,
) -> SwappedIn:
    """Finds the selected tokens in `cache`, and copies those that are missing from `host`.

    Args:
        selected: `[B, K]` positions, valid ones first.
        lengths: `[B]`, counting the newest token.
        host_slots: `[R, max length]`: the slot in `host` of each request's positions.
        requests: `[B]`: each row's request, or -1 for a padded row. By default, 0 to B - 1.
        group_size: Each selected g stands for that many positions, from `g * group_size` on.
        layer: Required if either cache or the hot buffer has layers. A hot buffer without layers
            must then serve that one layer only; layers that share one use `resolve`.

    Returns:
        The new cache and hot buffer, and each position's slot in the cache as int32
        `[B, K * group_size]`, with -1 for an invalid one.
    """
    hot, group_size = expect_hot(hot), _arguments.count("group_size", group_size)
    layers = [expect_cache(*x).spec.num_layers for x in (("host", host), ("cache", cache))]
    if on_host(cache.arrays[0]):
        raise ValueError("cache must be in device memory, got pinned_host; pass (host, cache, ...)")
    index = _hot.layer(hot, layer, *layers)
    batch = _batch(hot, selected, lengths, host_slots, requests, index, group_size)
    # The caches must fit each other as for a transfer of tokens.
    sides = Side("host", host), Side("cache", cache)
    trip(*sides, -1, -1, blocks=False, layer=layer if any(layers) else None)
    _checks.below(batch.host_slots, name="host_slots", limit=host._num_slots)
    if not batch.selected.size:
        return SwappedIn(cache, hot, batch.selected.repeat(group_size, 1))
    cache, tokens, lru, slots, _, filled = _swap_in(host, cache, hot, batch, group_size=group_size)
    _checks.below(slots, name="hot.slots", limit=cache._num_slots)
    _checks.below(filled, name="hot.slots", limit=cache._num_slots, distinct=True)
    return SwappedIn(cache, HotBuffer(tokens, lru, hot.slots), slots)


def resolve(
    hot: HotBuffer,
    selected: Indices,
    lengths: Indices,
    host_slots: Indices,
    *,
    requests: Indices | None = None,
    group_size: int = 1,
    layer: Layer | None = None,
) -> Resolved:
    """`swap_in` without the copy, so that several layers can share one selection.

    Returns:
        The new hot buffer, the slots, and the misses as arguments for `transfer_tokens`. The last
        three are `[B, K * group_size]`; each row lists its misses first, then -1.
    """
    hot, group_size = expect_hot(hot), _arguments.count("group_size", group_size)
    index = _hot.layer(hot, layer)
    batch = _batch(hot, selected, lengths, host_slots, requests, index, group_size)
    if not batch.selected.size:
        return Resolved(hot, *[batch.selected.repeat(group_size, 1)] * 3)
    tokens, lru, *lists = _resolve(hot, batch, group_size=group_size)
    return Resolved(HotBuffer(tokens, lru, hot.slots), *lists)


def _batch(
    hot: HotBuffer,
    selected: Indices,
    lengths: Indices,
    host_slots: Indices,
    requests: Indices | None,
    layer: jax.Array | None,
    group_size: int,
) -> _plan.Batch[jax.Array]:
    lengths, requests = _hot.rows(hot, lengths, requests, writes=True)
    selected = _hot.selection(hot, selected, len(lengths), group_size)
    return _plan.Batch(selected, lengths, _hot.host_table(hot, host_slots), requests, layer)


def _request_ids(
    hot: HotBuffer, lengths: Indices, requests: Indices | None, *, writes: bool
) -> tuple[jax.Array, jax.Array]:
    """The lengths and requests, with padding past the end, as JAX's negative indices wrap."""
    lengths, requests = _hot.rows(hot, lengths, requests, writes=writes)
    if requests is None:
        return whole(lengths), _count(len(lengths))
    return whole(lengths), whole(jnp.where(requests < 0, len(hot.slots), requests))


def _count(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)
