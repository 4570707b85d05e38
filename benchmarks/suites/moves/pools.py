"""Pools of random tokens for the moves, and the check that a move arrived."""

import functools

import jax
import numpy as np

import jaxkv
from benchmarks.harness.data import block_slots, id_sets, normal, worst_error
from benchmarks.harness.workload import BLOCK

Pairs = list[tuple[np.ndarray, np.ndarray]]


def random_pool(spec: jaxkv.CacheSpec, num_blocks: int, seed: int = 0) -> jaxkv.Cache:
    """A bfloat16 cache on the device."""
    shapes = jax.eval_shape(lambda: jaxkv.allocate(spec, num_blocks)).arrays
    return jaxkv.wrap(
        spec, *(normal(array.shape, seed=2 * seed + i) for i, array in enumerate(shapes))
    )


def id_pairs(limit: int, count: int, sets: int = 2) -> Pairs:
    """Random (source, destination) ids in two pools of `limit` blocks or slots."""
    return list(zip(id_sets(limit, count, sets), id_sets(limit, count, sets, seed=1), strict=True))


def slot_pairs(block_pairs: Pairs) -> Pairs:
    return [(block_slots(src, BLOCK), block_slots(dst, BLOCK)) for src, dst in block_pairs]


def tokens_at(cache: jaxkv.Cache, slots: np.ndarray) -> tuple[jax.Array, ...]:
    """K and V of those slots, in all layers, as `NHD` arrays on the device, from any pool."""
    copy = jaxkv.allocate_like(cache, len(slots) // BLOCK, layout=jaxkv.layouts.NHD)
    return _tokens_at(cache, copy, slots)


def same_tokens(source: jaxkv.Cache, target: jaxkv.Cache, slots: Pairs) -> bool:
    """Whether each destination slot equals its source slot, which must not be zero."""
    return all(all_equal(tokens_at(target, dst), tokens_at(source, src)) for src, dst in slots)


def all_equal(actual: tuple[jax.Array, ...], expected: tuple[jax.Array, ...]) -> bool:
    return all(float(worst_error(*pair)) == 0 for pair in zip(actual, expected, strict=True))


@functools.partial(jax.jit, donate_argnums=1)
def _tokens_at(cache: jaxkv.Cache, copy: jaxkv.Cache, slots: jax.Array) -> tuple[jax.Array, ...]:
    return jaxkv.transfer_tokens(cache, copy, slots, jax.numpy.arange(len(slots))).arrays
