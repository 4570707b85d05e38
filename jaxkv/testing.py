"""Checks for your own tests."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import subjaxprs

from jaxkv._cache.cache import Cache
from jaxkv._xla.primitive import Signature
from jaxkv._xla.sharding import caches_in

__all__ = ["assert_in_place"]

_NOT_DONATED = "updates or returns a cache that is not donated; add it to donate_argnums"
_CAUSES = {
    "all-gather": "gathers a sharded cache; keep it split by heads, and use only jaxkv's "
    "operations on it",
    "dynamic-update-slice": "rebuilds a cache slice by slice, as `scan` does for its inputs and "
    "outputs; carry the stacked cache and pass `layer`",
    "copy": "copies a cache. Is the old cache still used after a write? Is it an input and output "
    "of `scan`, not its carry, or reshaped around a call? On the CPU back end, a read and a later "
    "write also need jax.lax.optimization_barrier over the cache and the read's result, and "
    "JAX 0.11",
}

# `name = type opcode(` in XLA's text, and an array's bits and sizes within a type.
_INSTRUCTION = re.compile(rf" = (.+?) ({'|'.join(_CAUSES)})(?:-start)?\(")
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]+)\]")


def assert_in_place(jitted: Any, *args: Any) -> None:
    """Compiles `jitted(*args)` without running it, and looks for hidden copies of a cache.

    It knows a cache's arrays by their shapes, so it misses a copy in another shape, such as a layer
    that is sliced out to be read.

    Args:
        jitted: What `jax.jit`, `equinox.filter_jit` or `flax.nnx.jit` returns.
        args: With the caches, or with raw arrays that `jitted` wraps.

    Raises:
        AssertionError: If the program copies or gathers a cache in `args`, or updates one that is
            not donated. The message names the likely cause.
    """
    if not hasattr(jitted, "lower"):
        raise TypeError(f"jitted must be what jax.jit returns, got {jitted!r}")
    lowered = jitted.lower(*args)
    arrays = [x for cache in caches_in(args) for x in cache.arrays]
    if isinstance(lowered, jax.stages.Lowered):
        found = _wrapped(jitted.trace(*args).jaxpr, args, arrays)
    else:  # Equinox and Flax wrap JAX's stages, and show no jaxpr.
        lowered = lowered.lowered
        found = [] if arrays else _wrapped(_trace(jitted, args), args, arrays)
    found += [(x, _shard_shape(x)) for x in arrays]
    if not found:
        raise ValueError(
            "args holds no jaxkv.Cache and no array that jitted wraps, so there is nothing to check"
        )
    undonated = {(x.dtype, x.shape) for x in jax.tree.leaves(lowered.args_info) if not x.donated}
    local = {(x.dtype.itemsize, shape) for x, shape in found}
    kept = {(x.dtype.itemsize, shape) for x, shape in found if (x.dtype, x.shape) in undonated}
    sharded = {x.shape for x, _ in found if x.shape != _shard_shape(x)}
    for result, opcode in _INSTRUCTION.findall(lowered.compile().as_text()):
        for bits, sizes in _ARRAY.findall(result):
            made = int(bits or 8) // 8, tuple(map(int, sizes.split(",")))
            if made[1] in sharded if opcode == "all-gather" else made in local:
                cause = _NOT_DONATED if made in kept and opcode == "copy" else _CAUSES[opcode]
                raise AssertionError(f"The program {cause}. XLA has: {result} {opcode}")


def _wrapped(program: Any, args: Any, known: list[Any]) -> list[tuple[Any, tuple[int, ...]]]:
    """The raw arrays in `args` that the program's calls use as caches, with shapes to look for.

    Such an array has a cache array's dtype, and its size or, if layers are sliced out, its last
    axes. Both its own shape and the wrapped one count.
    """
    used = {(x.dtype, x.shape) for x in _cache_arrays(program.jaxpr)}
    used -= {(x.dtype, shape) for x in known for shape in (x.shape, _shard_shape(x))}
    found = []
    for x in filter(_is_array, jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Cache))):
        for (dtype, wrapped), own in itertools.product(used, {x.shape, _shard_shape(x)}):
            holds = math.prod(own) == math.prod(wrapped) or own[-len(wrapped) :] == wrapped
            if holds and x.dtype == dtype:
                found += [(x, _shard_shape(x)), (x, wrapped)]
    return found


def _cache_arrays(jaxpr: Any) -> Iterator[Any]:
    """The types of the arrays of every cache that one of jaxkv's calls takes."""
    for equation in jaxpr.eqns:
        if isinstance(signature := equation.params.get("signature"), Signature):
            operands = signature.tree.unflatten([x.aval for x in equation.invars])
            yield from (x for cache in caches_in(operands) for x in cache.arrays)
    for inner in subjaxprs(jaxpr):
        yield from _cache_arrays(inner)


def _trace(function: Any, args: Any) -> Any:
    """The jaxpr of `function(*args)`, with whatever is no array held static."""
    leaves, tree = jax.tree.flatten(args)

    def call(arrays: list[Any]) -> None:
        function(*jax.tree.unflatten(tree, [a if b is None else b for a, b in zip(leaves, arrays)]))

    return jax.make_jaxpr(call)([x if _is_array(x) else None for x in leaves])


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _shard_shape(array: Any) -> tuple[int, ...]:
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if sharding else array.shape
