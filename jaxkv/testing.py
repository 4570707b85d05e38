"""Checks for your own tests."""

import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxkv._cache.cache import Cache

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

    Raises:
        AssertionError: If the program copies or gathers a cache in `args`, or updates one that is
            not donated. The message names the likely cause.
    """
    if not hasattr(jitted, "lower"):
        raise TypeError(f"jitted must be what jax.jit returns, got {jitted!r}")
    lowered = jitted.lower(*args)
    arrays = list(_cache_arrays(args))
    if not arrays:
        raise ValueError("args holds no jaxkv.Cache, so there is nothing to check")
    donated = [info.donated for info in _cache_arrays(lowered.args_info)]
    local = [(x.dtype.itemsize, _shard_shape(x)) for x in arrays]
    kept = {array for array, given in zip(local, donated) if not given}
    sharded = {x.shape for x in arrays if x.shape != _shard_shape(x)}
    for result, opcode in _INSTRUCTION.findall(lowered.compile().as_text()):
        for bits, sizes in _ARRAY.findall(result):
            made = int(bits or 8) // 8, tuple(map(int, sizes.split(",")))
            if made[1] in sharded if opcode == "all-gather" else made in local:
                cause = _NOT_DONATED if made in kept and opcode == "copy" else _CAUSES[opcode]
                raise AssertionError(f"The program {cause}. XLA has: {result} {opcode}")


def _cache_arrays(tree: Any) -> Iterator[Any]:
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Cache)):
        yield from node.arrays if isinstance(node, Cache) else ()


def _shard_shape(array: Any) -> tuple[int, ...]:
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if sharding else array.shape
