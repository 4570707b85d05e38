"""A new cache with the same tokens, in another format or layout."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import layouts
from jaxkv._cache import view
from jaxkv._cache.allocate import HOST, allocate_beside
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache, Kind, expect_cache, on_host
from jaxkv._cache.spec import CacheSpec
from jaxkv._moves import plan as move
from jaxkv._moves.copies import transfer_blocks
from jaxkv._moves.execute import STAGE_BYTES
from jaxkv._tokens.values import load, store
from jaxkv._xla.call import Call
from jaxkv._xla.primitive import Operation


def convert(
    cache: Cache,
    *,
    format: Any = None,
    layout: layouts.Layout | None = None,
    scales: Sequence[Any] | None = None,
) -> Cache:
    """A new cache, in the same memory, that holds the same tokens.

    A new layout alone keeps every code and scale. With a new format or new static `scales`, each
    token is loaded and stored again. Without `scales`, a cache keeps its static scales only if it
    keeps its format; otherwise they are 1.
    """
    old = expect_cache("cache", cache).spec
    format = old.format if format is None else format
    spec = dataclasses.replace(old, format=format, layout=layout or old.layout)
    same_bytes = str(spec.format) == str(old.format) and scales is None
    if _holds_integers(old) != _holds_integers(spec):
        raise TypeError(
            f"format must hold integers just when the cache does, got {spec.format} for a cache of "
            f"{old.format}; to quantize floats, use formats.Scaled"
        )

    # A pinned pool must be allocated, and a packed page's padding cleared.
    if same_bytes and not on_host(cache.arrays[0]) and not spec._format.page:
        moved = _in_layout(cache, layout=spec.layout)
        if spec._static:  # Its own copies, placed as `allocate` would.
            own = allocate_beside(cache, spec, 1, "device", cache.scales).scales
            moved = Cache(moved.arrays, own, moved._kind)
        return jax.tree.map(_committed, moved)

    def new(cache: Cache) -> Cache:
        memory = HOST if on_host(cache.arrays[0]) else "device"
        static = cache.scales if same_bytes and old._static else scales
        target = allocate_beside(cache, spec, cache.num_blocks, memory, static)
        return _fill(cache, target, same_bytes)

    # Under `vmap`, each cache needs a target of its own.
    traced = isinstance(cache.arrays[0], jax.core.Tracer)
    return (jax.custom_batching.sequential_vmap(new) if traced else new)(cache)


@Operation
def _in_layout(cache: Cache, *, layout: layouts.Layout) -> Call:
    """Writes every byte of a new cache, so that nothing need clear it first."""
    spec, count = dataclasses.replace(cache.spec, layout=layout), cache.num_blocks
    arrays, scales = (
        tuple(Buffer(x.shape, x.dtype) for x in leaves)
        for leaves in (spec._arrays(count), spec._scales(count))
    )
    target = Cache(arrays, cache.scales if spec._static else scales, Kind.of(spec, False))
    pairs = list(zip(view.moving(cache), view.moving(target), strict=True))
    return Call("move", move.move(pairs, count, move.select(), move.select(), blocks=True), target)


def _committed(array: jax.Array) -> jax.Array:
    """As `allocate`'s arrays are, so that a step on the new cache compiles once."""
    return array if isinstance(array, jax.core.Tracer) else jax.device_put(array, array.sharding)


def _holds_integers(spec: CacheSpec) -> bool:
    return spec._plain and not jnp.issubdtype(spec.format, jnp.inexact)


@functools.partial(jax.jit, static_argnums=2, donate_argnums=1)
def _fill(source: Cache, target: Cache, same_bytes: bool) -> Cache:
    spec = source.spec
    if same_bytes:
        blocks = jnp.arange(source.num_blocks)
        return transfer_blocks(source, target, blocks, blocks)
    float_bytes = 4 * spec.block_size * spec.num_heads * sum(spec._widths)
    tokens = min(max(STAGE_BYTES // float_bytes, 1), source.num_blocks) * spec.block_size
    rounds = -(-source._num_slots // tokens)
    narrow = jnp.issubdtype(spec._dtype, jnp.floating) and spec._dtype.itemsize == 1
    dtype = jnp.float32 if narrow or not spec._plain else None

    def copy(step: Any, target: Cache) -> Cache:
        layer = step // rounds if spec.num_layers else None
        first, offsets = step % rounds * tokens, jnp.arange(tokens)
        slots = jnp.where(offsets < source._num_slots - first, first + offsets, -1)
        rows = jax.tree.leaves(load(source, slots, layer=layer, dtype=dtype))
        return store(target, slots, *rows, layer=layer)

    # The first step stands outside the loop, as inside `shard_map` it changes the target's type.
    return jax.lax.fori_loop(1, rounds * (spec.num_layers or 1), copy, copy(0, target))
