"""Finds selected tokens in a hot buffer, and copies in those that are missing."""

from typing import NamedTuple

import jax

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache, on_host
from jaxkv._moves.transfer import Side, prepare
from jaxkv._sparse import plan
from jaxkv._sparse.hot import (
    HotBuffer,
    expect_host_slots,
    expect_hot,
    expect_layer,
    expect_rows,
    expect_selected,
)
from jaxkv._xla import checks
from jaxkv._xla.primitive import Operation

_resolve, _swap_in = Operation(plan.resolve), Operation(plan.swap_in)


class SwappedIn(NamedTuple):
    cache: Cache
    hot: HotBuffer
    slots: jax.Array


class Resolved(NamedTuple):
    hot: HotBuffer
    slots: jax.Array
    src_slots: jax.Array
    dst_slots: jax.Array


for _type in (HotBuffer, Resolved, SwappedIn):
    jax.export.register_namedtuple_serialization(_type, serialized_name=f"jaxkv.{_type.__name__}")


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
    hot, group_size = expect_hot(hot), arguments.count("group_size", group_size)
    layers = [expect_cache(*x).spec.num_layers for x in (("host", host), ("cache", cache))]
    if on_host(cache.arrays[0]):
        raise ValueError("cache must be in device memory, got pinned_host; pass (host, cache, ...)")
    index = expect_layer(hot, layer, *layers)
    batch = _batch(hot, selected, lengths, host_slots, requests, index, group_size)
    # The caches must fit each other as for a transfer of tokens.
    sides = Side("host", host), Side("cache", cache)
    prepare(*sides, -1, -1, blocks=False, layer=layer if any(layers) else None)
    checks.below(batch.host_slots, name="host_slots", limit=host._num_slots)
    if not batch.selected.size:
        return SwappedIn(cache, hot, batch.selected.repeat(group_size, 1))
    cache, tokens, lru, slots, _, filled = _swap_in(host, cache, hot, batch, group_size=group_size)
    checks.below(slots, name="hot.slots", limit=cache._num_slots)
    checks.below(filled, name="hot.slots", limit=cache._num_slots, distinct=True)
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
    hot, group_size = expect_hot(hot), arguments.count("group_size", group_size)
    index = expect_layer(hot, layer)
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
) -> plan.Batch[jax.Array]:
    lengths, requests = expect_rows(hot, lengths, requests, writes=True)
    selected = expect_selected(hot, selected, len(lengths), group_size)
    return plan.Batch(selected, lengths, expect_host_slots(hot, host_slots), requests, layer)
