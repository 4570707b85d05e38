"""Moves blocks between a cache and NumPy, a chunk at a time, through a small `NHD` host pool.

The cache itself is never viewed from NumPy, which would copy it or stop its donation.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxkv import layouts
from jaxkv._cache.allocate import HOST, allocate_like
from jaxkv._cache.cache import Cache, MeshAxis, mesh_axes, partition_specs
from jaxkv._cache.spec import ArraySpec, CacheSpec
from jaxkv._moves.copies import transfer_blocks

CHUNK_BYTES = 16 << 20
"""Of the staging pool, unless one block needs more."""


def staged_arrays(spec: CacheSpec, num_blocks: int) -> tuple[ArraySpec, ...]:
    """Of the staging pool: K, any V, and the scales that travel with a block."""
    spec = dataclasses.replace(spec, layout=layouts.NHD)
    return spec._arrays(num_blocks) + (() if spec._static else spec._scales(num_blocks))


class Staging:
    """For `num_blocks` blocks of caches that are placed as `like` is.

    Blocks come and go as one array for each of `staged_arrays`, with the block axis first.
    """

    def __init__(self, name: str, like: Cache, num_blocks: int) -> None:
        self._like, self._num_blocks = like, num_blocks
        self.mesh, self._head_axis, self._block_axis = _placement(name, like)
        sizes = self.mesh.shape if self.mesh else {}
        self.ways = math.prod(sizes[axis] for axis in jax.tree.leaves(self._block_axis))
        most = max(CHUNK_BYTES // (like.spec.bytes_per_block * self.ways), 1)
        self._size = min(most, 1 << (num_blocks - 1).bit_length())  # Few sizes, few compilations.
        self._arrays = staged_arrays(like.spec, self._size * self.ways)

    def chunks(self) -> Iterator[slice]:
        for start in range(0, self._num_blocks, self._size):
            yield slice(start, min(start + self._size, self._num_blocks))

    def read(self, cache: Cache, blocks: np.ndarray) -> Iterator[np.ndarray]:
        rows, in_cache, in_pool = self._route(cache, blocks)
        pool = self._transfer(cache, self._new_pool(), in_cache, in_pool)
        for leaf, array in zip(jax.tree.leaves(pool), self._arrays):
            yield _blocks_first(np.asarray(leaf), array)[rows]

    def write(self, cache: Cache, blocks: np.ndarray, values: Sequence[np.ndarray]) -> Cache:
        """Donates the cache."""
        rows, in_cache, in_pool = self._route(cache, blocks)
        pool = self._new_pool()
        leaves = jax.tree.leaves(pool)
        for at, (value, array) in enumerate(zip(values, self._arrays, strict=True)):
            staged = np.zeros(array.shape, array.dtype)
            _blocks_first(staged, array)[rows] = value
            leaves[at] = jax.device_put(staged, leaves[at].sharding)
        # Without the wait, every chunk's pool could be alive at once.
        return jax.block_until_ready(self._transfer(pool._with(leaves), cache, in_pool, in_cache))

    def _new_pool(self) -> Cache:
        return allocate_like(self._like, self._size * self.ways, memory=HOST, layout=layouts.NHD)

    def _route(self, cache: Cache, blocks: np.ndarray) -> tuple[np.ndarray, ...]:
        """The blocks' rows in the staging pool, and each device's local ids on either side.

        Where blocks are split over devices, so are those rows, and a block stays with its owner.
        """
        owners, local = np.divmod(blocks, cache.num_blocks // self.ways)
        order = np.arange(len(blocks))
        rows = owners * self._size + order
        in_cache, in_pool = np.full((2, self._size * self.ways), -1, np.int32)
        in_cache[rows], in_pool[rows] = local, order
        return rows, in_cache, in_pool

    def _transfer(self, source: Cache, target: Cache, src: np.ndarray, dst: np.ndarray) -> Cache:
        return _jitted(self.mesh, self._head_axis, self._block_axis)(source, target, src, dst)


def _blocks_first(values: np.ndarray, array: ArraySpec) -> np.ndarray:
    return np.moveaxis(values, array.axes.index(("P",)), 0)


def _placement(name: str, cache: Cache) -> tuple[Mesh | None, MeshAxis, MeshAxis]:
    """The cache's mesh, and the axes that split its heads and its blocks."""
    sharding = getattr(cache.arrays[0], "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        return None, None, None
    if not sharding.is_fully_addressable:
        raise ValueError(f"{name} spans several processes; wrap this process's shards instead")
    axes = mesh_axes(cache, sharding.spec)
    if len(jax.tree.leaves(tuple(sharding.spec))) != len(jax.tree.leaves(axes)):
        raise ValueError(f"{name} must be split by heads or blocks alone, got {sharding.spec}")
    return sharding.mesh, *axes


@functools.lru_cache(maxsize=16)
def _jitted(mesh: Mesh | None, head_axis: MeshAxis, block_axis: MeshAxis) -> Callable[..., Any]:
    def on_each_device(source: Cache, target: Cache, src: jax.Array, dst: jax.Array) -> Cache:
        specs = functools.partial(partition_specs, head_axis=head_axis, block_axis=block_axis)
        in_specs = specs(source), specs(target), jax.P(block_axis), jax.P(block_axis)
        if mesh and mesh.explicit_axes:
            src, dst = jax.sharding.reshard((src, dst), jax.P(block_axis))
        transfer = jax.shard_map(transfer_blocks, in_specs=in_specs, out_specs=specs(target))
        return transfer(source, target, src, dst)

    return jax.jit(on_each_device if mesh else transfer_blocks, donate_argnums=1)
