"""Storing and loading tokens' values, with any cast or quantization in the same pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkv._cache import arguments
from jaxkv._cache.arguments import MAX_INDEX, Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._cache.format import PLAIN_FLOATS, VALUES
from jaxkv._moves import primitives
from jaxkv._tokens import quantize
from jaxkv._xla import checks
from jaxkv._xla.sharding import ByHead, replicated


def slots_for(block_tables: Indices, positions: Indices, block_size: int) -> jax.Array:
    """The int32 slots of `positions` `[B, ...]` in sequences with `block_tables` `[B, M]`.

    A slot is -1 where the position is negative or past the table, or the block id is negative.
    """
    block_size = arguments.count("block_size", block_size)
    tables = arguments.indices("block_tables", block_tables)
    positions = arguments.indices("positions", positions)
    if tables.ndim != 2 or positions.shape[:1] != tables.shape[:1]:
        raise ValueError(
            f"block_tables and positions must be [B, M] and [B, ...], got {tables.shape} and "
            f"{positions.shape}; for a flat batch, pass block_tables[rows]"
        )
    if not tables.shape[1]:
        return jnp.full_like(positions, -1)
    entries, offsets = jnp.divmod(positions, block_size)
    by_row = entries.clip(0, tables.shape[1] - 1).reshape(len(tables), math.prod(entries.shape[1:]))
    blocks = jnp.take_along_axis(tables, by_row, 1, mode="clip").reshape(entries.shape)
    inside = (positions >= 0) & (positions < MAX_INDEX) & (entries < tables.shape[1])
    valid = inside & (blocks >= 0) & (blocks < MAX_INDEX // block_size)
    return jnp.where(valid, blocks * block_size + offsets, -1)


def store(
    cache: Cache,
    slots: Indices,
    key: ArrayLike,
    value: ArrayLike | None = None,
    *,
    layer: Layer | None = None,
) -> Cache:
    """Writes tokens, and returns the new cache. Under a donating `jit` it is in place.

    Args:
        slots: Of any shape. A negative or too large one is skipped.
        key, value: `slots.shape + (H, D)`, or `slots.shape + (D,)` when H is 1. Floats are cast or
            quantized to the cache's format.
        layer: Required if the cache has layers.
    """
    slots, index = locate(cache, slots, layer, writes=True)
    spec, given = cache.spec, each_part(cache, key, value)
    rows = [as_rows(name, x, slots, cache, width) for (name, x), width in zip(given, spec._widths)]
    rows = [_storable(name, x, spec.format) for (name, _), x in zip(given, rows)]
    if not slots.size:
        return cache
    if all(x.dtype == spec._dtype for x in rows) and spec._plain:
        return primitives.scatter([cache], slots.ravel(), index, ByHead(rows))[0]
    if rows[0].dtype != rows[-1].dtype:
        rows = [x.astype(jnp.float32) for x in rows]
    return quantize.store(cache, slots.ravel(), index, rows)


def load(
    cache: Cache, slots: Indices, *, layer: Layer | None = None, dtype: DTypeLike | None = None
) -> Any:
    """`(key, value)`, or one array where there is no V, each `slots.shape + (H, D)`.

    Args:
        slots: Of any shape. A negative or too large one loads as zeros.
        layer: Required if the cache has layers.
        dtype: By default the stored one, or bfloat16 for a quantized format.
    """
    slots, index = locate(cache, slots, layer, writes=False)
    spec = cache.spec
    plain = spec._plain
    default = spec.format if plain else jnp.bfloat16
    dtype = np.dtype(default if dtype is None else dtype)
    if dtype not in VALUES and not (plain and _holds(dtype, spec.format)):
        raise TypeError(
            f"dtype must be float32, float16 or bfloat16 for {spec.format}, got {dtype}"
        )
    if not slots.size:
        rows = [jnp.zeros((0, spec.num_heads, width), dtype) for width in spec._widths]
    elif not plain or (dtype != spec.format and dtype in VALUES and spec.format in PLAIN_FLOATS):
        rows = quantize.dequantize(cache, slots.ravel(), index, dtype=dtype)
    else:
        rows = [x.astype(dtype) for x in primitives.gather([cache], slots.ravel(), index)]
    return one_or_two([x.reshape(*slots.shape, *x.shape[1:]) for x in rows])


def locate(
    cache: Cache, slots: Indices, layer: Layer | None, *, writes: bool
) -> tuple[jax.Array, jax.Array | None]:
    """The slots and the layer, checked."""
    spec = expect_cache("cache", cache).spec
    slots, index = arguments.indices("slots", slots), arguments.layer(layer, spec.num_layers)
    checks.below(slots, name="slots", limit=cache._num_slots, distinct=writes)
    checks.below(index, name="layer", limit=spec.num_layers)
    return flattenable(slots, slots.ndim), index


def each_part(cache: Cache, key: Any, value: Any) -> list[tuple[str, Any]]:
    if (value is None) != (cache.spec.value_dim == 0):
        problem = "is required, as the cache has V" if value is None else "must be None without V"
        raise ValueError(f"value {problem}; the cache has value_dim={cache.spec.value_dim}")
    return [("key", key), ("value", value)][: len(cache.spec._widths)]


def as_rows(name: str, array: Any, slots: jax.Array, cache: Cache, width: int) -> jax.Array:
    """As `[n, H, width]` in device memory."""
    array, heads = arguments.values(name, array), cache.spec.num_heads
    shape = (*slots.shape, heads, width)
    if array.shape != shape and (heads > 1 or array.shape != (*slots.shape, width)):
        last = "D" if width in cache.spec._widths else width
        raise ValueError(f"{name} must be slots.shape + (H, {last}) = {shape}, got {array.shape}")
    return flattenable(array, slots.ndim).reshape(slots.size, heads, width)


def flattenable(x: jax.Array, axes: int) -> jax.Array:
    """`x`, such that its first axes can be merged: an Explicit mesh may split only the first."""
    return replicated(x, axes) if any(tuple(jax.typeof(x).sharding.spec)[1:axes]) else x


def one_or_two(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _holds(dtype: np.dtype, stored: np.dtype) -> bool:
    """Whether `dtype` holds every stored value. NumPy alone says so of FP8 and int8."""
    return dtype == stored or (dtype.itemsize > stored.itemsize and np.can_cast(stored, dtype))


def _storable(name: str, x: jax.Array, format: Any) -> jax.Array:
    """`x` in a plain format's own type, or in one that the kernels encode."""
    plain = isinstance(format, np.dtype)
    if plain and x.dtype == format:
        return x
    floats = x.dtype in VALUES or x.dtype == np.float64
    if floats and (not plain or format in PLAIN_FLOATS):
        return x if x.dtype in VALUES else x.astype(jnp.float32)
    if floats and jnp.issubdtype(format, jnp.floating):
        limits = jnp.finfo(format)
        return (x.clip(float(limits.min), float(limits.max)) if limits.bits == 8 else x).astype(
            format
        )
    if (
        plain
        and all(jnp.issubdtype(t, jnp.integer) for t in (x.dtype, format))
        and np.can_cast(x.dtype, format)
    ):
        return x.astype(format)
    if plain and not jnp.issubdtype(format, jnp.floating):
        raise TypeError(
            f"{name} must be {format} like the cache, got {x.dtype}; to quantize floats, "
            "use formats.Scaled"
        )
    raise TypeError(
        f"{name} must be float32, float16 or bfloat16 for {format}, got {x.dtype}; "
        "for codes that are already quantized, use store_raw"
    )
