"""A shape's pool, and the indices and tokens of the calls that take turns on it."""

import functools
from typing import NamedTuple

import jax
import numpy as np

import jaxkv
from benchmarks.harness.data import id_sets, normal, rotation, worst_error
from benchmarks.suites.sweep.shapes import Shape


class Batch(NamedTuple):
    """One call's sequences, with any padding last."""

    tables: np.ndarray
    lengths: np.ndarray
    slots: np.ndarray  # of every token
    blocks: np.ndarray  # that the tables list
    values: tuple[jax.Array, ...]  # K and any V, for `slots`


class Pool:
    """Batches that share no block, and enough of them to leave L2."""

    def __init__(self, shape: Shape) -> None:
        self.shape, block_size = shape, shape.spec.block_size
        self.tokens = int(shape.lengths.sum())
        self.blocks = int(np.ceil(shape.lengths / block_size).sum())
        self.stored_bytes = self.tokens * shape.spec.bytes_per_block // block_size
        self.value_bytes = self.tokens * shape.spec.num_heads * sum(shape.widths) * 2
        count = rotation(self.stored_bytes) // 2 * 2  # Copies take them in pairs.
        self.num_blocks = count * self.blocks
        block_sets = id_sets(self.num_blocks, self.blocks, count)
        self.batches = [self._batch(blocks, seed) for seed, blocks in enumerate(block_sets)]

    def empty(self) -> jaxkv.Cache:
        return jaxkv.allocate(self.shape.spec, self.num_blocks)

    def filled(self) -> jaxkv.Cache:
        cache = self.empty()
        for batch in self.batches:
            cache = _store(cache, batch.slots, *batch.values)
        return cache

    def matches(self, actual: jax.Array | tuple[jax.Array, ...], expected: Batch) -> bool:
        """Whether each token is the batch's, within the format's rounding."""
        tolerance = 0.25 if self.shape.spec.format is jaxkv.formats.NVFP4 else 0.06
        pairs = zip(jax.tree.leaves(actual), expected.values, strict=True)
        return all(worst_error(a[: self.tokens], b[: self.tokens]) <= tolerance for a, b in pairs)

    def _batch(self, blocks: np.ndarray, seed: int) -> Batch:
        shape, lengths, block_size = self.shape, self.shape.lengths, self.shape.spec.block_size
        used = np.arange(0, lengths.max(), block_size) < lengths[:, None]
        tables = np.full(used.shape, -1, np.int32)
        tables[used] = blocks
        positions = np.arange(lengths.max(), dtype=np.int32)
        slots = tables[:, positions // block_size] * block_size + positions % block_size
        slots = slots[positions < lengths[:, None]]
        if shape.scattered:  # The same order in every batch, so that a copy's tokens correspond.
            slots = np.random.default_rng(0).permutation(slots)
        if shape.padded:
            lengths = _doubled(lengths, 0)
            tables, slots, blocks = (_doubled(x, -1) for x in (tables, slots, blocks))
        values = tuple(
            normal((len(slots), shape.spec.num_heads, width), seed=2 * seed + side)
            for side, width in enumerate(shape.widths)
        )
        return Batch(tables, lengths, slots, blocks, values)


pool_of = functools.lru_cache(maxsize=1)(Pool)
_store = jax.jit(jaxkv.store, donate_argnums=0)


def _doubled(array: np.ndarray, padding: int) -> np.ndarray:
    return np.pad(array, [(0, length) for length in array.shape], constant_values=padding)
