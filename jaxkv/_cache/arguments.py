"""Counts, indices, values and layers, from whatever form they come in."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_INDEX = 2**31 - 1

Indices = Any
"""Integers of any type: a JAX array, a NumPy array or a list."""
Layer = int | np.integer | jax.Array


def count(name: str, value: Any, least: int = 1) -> int:
    """A Python integer that sets a shape."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, got {value!r}") from None
    if not least <= number <= MAX_INDEX:
        raise ValueError(f"{name} must be from {least} to 2**31 - 1, got {number}")
    return number


def indices(name: str, values: Indices) -> jax.Array:
    """As int32. What int32 cannot hold becomes another index that is out of range."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        if isinstance(values, list | tuple):
            return jnp.stack([indices(name, value) for value in values])
        array: Any = values
    else:
        try:
            array = np.asarray(values)  # JAX would wrap 64-bit values
        except ValueError:
            raise ValueError(f"{name} has rows of unequal length; pad them with -1") from None
        if array.dtype == object and not array.ndim and not isinstance(values, int):
            raise TypeError(f"{name} must be an array or a list, got {type(values).__name__}")
    if array.size == 0:
        return jnp.zeros(array.shape, jnp.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {array.dtype}; use .astype(jnp.int32)")
    limits = jnp.iinfo(array.dtype)
    if limits.max > MAX_INDEX:
        array = array.clip(*np.array([max(limits.min, -1), MAX_INDEX], array.dtype))
    return jnp.asarray(array.astype(np.int32))


def values(name: str, given: Any) -> jax.Array:
    """As a JAX array. Without `jax_enable_x64`, JAX would wrap integers that need 64 bits."""
    leaves = [x if _is_jax(x) or np.isscalar(x) else np.asarray(x) for x in jax.tree.leaves(given)]
    known = (np.asarray(x) for x in leaves if not _is_jax(x))
    integers = [x for x in known if x.size and x.dtype.kind in "iu"]
    dtype = jnp.result_type(*leaves) if integers else None
    if dtype is not None and jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        for value in (int(end) for x in integers for end in (x.min(), x.max())):
            if not limits.min <= value <= limits.max:
                raise ValueError(
                    f"{name} holds {value}, which does not fit {dtype}; cast it yourself, or set "
                    "jax_enable_x64 and use a 64-bit format"
                )
    return jnp.asarray(given)


def _is_jax(x: Any) -> bool:
    return isinstance(x, jax.Array) or hasattr(x, "__jax_array__")


def index_pairs(unit: str, src: Indices, dst: Indices) -> tuple[jax.Array, jax.Array]:
    """Flat sources and destinations. `unit` is "blocks" or "slots"."""
    src, dst = indices(f"src_{unit}", src), indices(f"dst_{unit}", dst)
    if src.shape != dst.shape:
        raise ValueError(
            f"src_{unit} and dst_{unit} must have one shape, got {src.shape} and {dst.shape}; "
            "pad the shorter with -1"
        )
    return src.ravel(), dst.ravel()


def is_static(layer: Layer) -> bool:
    return not isinstance(layer, jax.Array)


def layer(value: Layer | None, num_layers: int | None) -> jax.Array | None:
    """The int32 scalar that picks a layer of a cache; None for a cache without layers."""
    if num_layers is None:
        if value is not None:
            raise ValueError("layer was given, but the cache has no layer axis; leave it out")
        return None
    if value is None:
        raise ValueError(f"layer is required, as the cache has {num_layers} layers; pass layer=")
    index = indices("layer", value)
    if index.shape:
        raise ValueError(f"layer must be one integer, got an array of shape {index.shape}")
    if is_static(value) and not 0 <= value < num_layers:
        raise ValueError(f"layer must be from 0 to {num_layers - 1} of {num_layers}, got {value}")
    return index
