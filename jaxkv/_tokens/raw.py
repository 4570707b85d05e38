"""Storing and loading tokens' codes and scales, with the bytes unchanged."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._cache import view
from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache
from jaxkv._moves import primitives
from jaxkv._tokens.values import as_rows, each_part, locate, one_or_two
from jaxkv._xla.sharding import ByHead

Raw = tuple[jax.Array, jax.Array | None]


def load_raw(cache: Cache, slots: Indices, *, layer: Layer | None = None) -> Any:
    """As `load`, with `(codes, scales)` in place of each array.

    Both are `slots.shape + (H, n)`. Codes have their own dtype, or uint8 for FP4 and mixed rows.
    Scales have their stored type; they are None if they are static, inside the rows or absent.
    """
    slots, index = locate(cache, slots, layer, writes=False)
    if slots.size:
        rows = primitives.gather([cache], slots.ravel(), index)
    else:
        rows = [jnp.zeros((0, x.head.size, x.width), x.dtype) for x in view.moving(cache)]
    rows = [x.reshape(*slots.shape, *x.shape[1:]) for x in rows]
    if len(rows) == len(cache.spec._widths):
        return one_or_two([(codes, None) for codes in rows])
    return one_or_two(list(zip(rows[::2], rows[1::2])))


def store_raw(
    cache: Cache, slots: Indices, key: Raw, value: Raw | None = None, *, layer: Layer | None = None
) -> Cache:
    """Writes what `load_raw` gives, for KV that arrives quantized. Not for per-block formats."""
    slots, index = locate(cache, slots, layer, writes=True)
    format, given, views = cache.spec.format, each_part(cache, key, value), view.moving(cache)
    if cache.spec._per == "block":
        raise ValueError(f"store_raw cannot write {format}, as a block shares a scale; use store")
    has_scales = len(views) > len(given)
    arrays = []
    for name, pair in given:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{name} must be (codes, scales), got {type(pair).__name__}")
        if has_scales == (pair[1] is None):
            raise ValueError(
                f"{name}'s scales must be {'an array' if has_scales else None} for {format}"
            )
        arrays += [(f"{name}'s codes", pair[0]), (f"{name}'s scales", pair[1])][: 1 + has_scales]
    rows = [as_rows(name, x, slots, cache, at.width) for (name, x), at in zip(arrays, views)]
    for (name, _), x, at in zip(arrays, rows, views):
        if x.dtype != at.dtype:
            as_bytes = x.dtype.itemsize == at.dtype.itemsize == 1
            fix = ".view() on the same bytes" if as_bytes else ".astype()"
            raise TypeError(f"{name} must be {at.dtype} for {format}, got {x.dtype}; use {fix}")
    return (
        primitives.scatter([cache], slots.ravel(), index, ByHead(rows))[0] if slots.size else cache
    )
