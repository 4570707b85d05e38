"""Moves in plain JAX on stacked `NHD` caches: gathers and scatters of flat rows.

Each takes what it updates first, as `time_updates` passes it.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkv
from benchmarks.harness.workload import BLOCK


def copy(cache: jaxkv.Cache, src: jax.Array, dst: jax.Array, unit: int) -> jaxkv.Cache:
    """Of ids that each stand for `unit` tokens."""

    def move(array: jax.Array) -> jax.Array:
        # A gather fused into the scatter reads what it writes, so XLA would copy the whole pool.
        rows = jax.lax.optimization_barrier(_get(array, src, unit))
        return _set(array, dst, rows, unit)

    return jax.tree.map(move, cache)


def zero_blocks(cache: jaxkv.Cache, blocks: jax.Array) -> jaxkv.Cache:
    return jax.tree.map(lambda x: _set(x, blocks, 0), cache)


def scatter_heads(
    ranks: list[jaxkv.Cache], whole: jaxkv.Cache, src: jax.Array, dst: jax.Array
) -> list[jaxkv.Cache]:
    def write(rank: int, target: jax.Array, source: jax.Array) -> jax.Array:
        blocks = _get(source, src)
        shares = blocks.reshape(len(blocks), BLOCK, len(ranks), -1)
        return _set(target, dst, shares[:, :, rank].reshape(len(blocks), -1))

    return [
        jaxkv.wrap(cache.spec, *map(partial(write, rank), cache.arrays, whole.arrays))
        for rank, cache in enumerate(ranks)
    ]


def gather_heads(
    whole: jaxkv.Cache, ranks: list[jaxkv.Cache], src: jax.Array, dst: jax.Array
) -> jaxkv.Cache:
    def write(target: jax.Array, *sources: jax.Array) -> jax.Array:
        shares = [_get(x, src).reshape(-1, *x.shape[2:]) for x in sources]
        return _set(target, dst, jnp.concatenate(shares, axis=2).reshape(len(shares[0]), -1))

    return jaxkv.wrap(whole.spec, *map(write, whole.arrays, *(rank.arrays for rank in ranks)))


def _rows(array: jax.Array, ids: jax.Array, unit: int) -> tuple[jax.Array, jax.Array]:
    """An `[L, P, S, ...]` array as rows of `unit` tokens, and those ids' rows in every layer."""
    layers, blocks = array.shape[:2]
    per_layer = blocks * BLOCK // unit
    rows = (jnp.arange(layers)[:, None] * per_layer + ids).ravel()
    return array.reshape(layers * per_layer, -1), rows


def _get(array: jax.Array, ids: jax.Array, unit: int = BLOCK) -> jax.Array:
    flat, rows = _rows(array, ids, unit)
    return flat.at[rows].get(mode="clip")


def _set(array: jax.Array, ids: jax.Array, values: Any, unit: int = BLOCK) -> jax.Array:
    flat, rows = _rows(array, ids, unit)
    return flat.at[rows].set(values, unique_indices=True, mode="drop").reshape(array.shape)
