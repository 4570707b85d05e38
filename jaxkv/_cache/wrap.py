"""Caches made of the user's own arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import layouts
from jaxkv._cache import reshaped
from jaxkv._cache.allocate import HOST, expect_spec, static_scales
from jaxkv._cache.cache import UNPINNED, UNPINNED_MESSAGE, Cache, Kind, check_size, on_host
from jaxkv._cache.spec import CacheSpec


def wrap(spec: CacheSpec, *arrays: Any, scales: Sequence[Any] | None = None) -> Cache:
    """Your own arrays as a cache, with no copy.

    Neighbouring axes of the layout may be merged or split, as in `[P * S, H, D]` or
    `[P, S, 2H / 2, 2, D]`. The cache keeps that shape. Scales have the layout's own.

    An `NHD` or packed array may also come as `[P, n]` (`[L, P, n]`), with `n` at least a block's
    size. The rest is padding, which is never touched.

    Args:
        scales: The arrays of per-token or per-block scales, or static scales as for `allocate`.
    """
    expect_spec(spec)
    expected = spec._arrays(1)
    if len(arrays) != len(expected) or not all(map(_is_array, arrays)):
        given = ", ".join(type(x).__name__ for x in arrays)
        raise ValueError(f"expected {len(expected)} arrays for {spec}, got {len(arrays)}: {given}")
    cache = Cache(arrays, _scales(spec, scales), _kind(spec, [tuple(x.shape) for x in arrays]))
    if cache.spec != spec:
        raise ValueError(f"arrays of shape {arrays[0].shape} make {cache.spec}, but spec is {spec}")
    for x in jax.tree.leaves(cache):
        if _memory_kind(x) == UNPINNED:
            raise ValueError(UNPINNED_MESSAGE)
    _check_memory([*arrays, *(() if spec._static else cache.scales)])
    return cache


def _kind(spec: CacheSpec, shapes: list[reshaped.Shape]) -> Kind:
    """`[P, n]` comes first, since a padded block could also pass for several."""
    first, layers = shapes[0], (spec.num_layers,) if spec.num_layers else ()
    if 0 in first:
        check_size(spec, 0)
    flat = spec.layout == layouts.NHD and len(first) >= 2 and first[:-2] == layers
    if flat and first[-1] >= math.prod(spec._arrays(1)[0].shape[len(layers) :]):
        return Kind.of(spec, flat=True)
    base, forms = reshaped.describe(spec, shapes)
    return Kind(base, False, forms) if forms else Kind.of(spec)


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _memory_kind(x: Any) -> str | None:
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return x.sharding.memory_kind if concrete else None


def _scales(spec: CacheSpec, scales: Any) -> tuple[Any, ...]:
    if spec._per and not spec._static:
        listed = isinstance(scales, tuple | list) and all(map(_is_array, scales))
        if not listed or len(scales) != len(spec._widths):
            raise ValueError(f"{spec.format} needs scales=, an array for K and one for any V")
        return tuple(scales)
    values = static_scales(spec, scales)
    # An array of the right type stays as it is, with its memory and its sharding.
    return tuple(
        x if _is_array(x) and (x.shape, x.dtype) == (full.shape, full.dtype) else jnp.array(full)
        for x, full in zip(scales or [None] * len(values), values)
    )


def _check_memory(leaves: list[Any]) -> None:
    """JAX would copy an array to the memory that its type, or its neighbour's, names."""
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    if len(set(map(on_host, arrays))) > 1:
        raise ValueError(f"arrays and scales must be in one memory, got {HOST} for only some")
    for x in arrays:
        if _memory_kind(x) == HOST and not on_host(x):
            raise ValueError(
                f"an array is in {HOST} memory, but its JAX type says device; make it with "
                "jax.device_put of a NumPy array"
            )
