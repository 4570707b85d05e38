"""The primitives that cast, quantize and dequantize rows `[n, H, width]`."""

import jax
import numpy as np

from jaxkv._cache.arguments import MAX_INDEX
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._tokens import plan
from jaxkv._xla.call import Call
from jaxkv._xla.primitive import Operation, read_by_row
from jaxkv._xla.sharding import ByHead

MAX_BLOCK_STORE = 2**27
"""Tokens in one store to a per-block format."""


def store(cache: Cache, slots: jax.Array, layer: jax.Array | None, rows: list[jax.Array]) -> Cache:
    if cache.spec._per != "block":
        return quantize(cache, slots, layer, ByHead(rows))
    if slots.size > MAX_BLOCK_STORE:
        raise ValueError(f"a per-block store takes at most 2**27 slots, got {slots.size}; split it")
    if slots.size <= plan.MAX_UNINDEXED:
        return rescale(cache, slots, layer, ByHead(rows), None)
    # A call of its own, so that XLA builds one index for all the layers that share these slots.
    index = index_blocks(slots, block_size=cache.spec.block_size, num_slots=cache._num_slots)
    return rescale(cache, None, layer, ByHead(rows), index)


@Operation
def quantize(cache: Cache, slots: Buffer, layer: Buffer | None, rows: list[Buffer]) -> Call:
    return Call("quantize", _plan(cache, slots, layer, rows), cache)


@read_by_row
def dequantize(cache: Cache, slots: Buffer, layer: Buffer | None, *, dtype: np.dtype) -> Call:
    shapes = ((*slots.shape, cache.spec.num_heads, width) for width in cache.spec._widths)
    rows = [Buffer(shape, dtype, by_head=True) for shape in shapes]
    return Call("dequantize", _plan(cache, slots, layer, rows), rows)


@Operation
def index_blocks(slots: Buffer, *, block_size: int, num_slots: int) -> Call:
    """Which blocks a store touches, and which of its rows goes to each slot."""
    index = plan.block_index(slots.shape[0], block_size, num_slots)
    return Call("index_blocks", plan.IndexBlocks(index, slots), index.buffer)


@Operation
def rescale(
    cache: Cache,
    slots: Buffer | None,
    layer: Buffer | None,
    rows: list[Buffer],
    table: Buffer | None,
) -> Call:
    """Takes either the slots or their index."""
    size, index = cache.spec.block_size, None
    if table:
        index = plan.block_index(rows[0].shape[0], size, cache._num_slots)._replace(buffer=table)
    both = plan.Rescale(index, size, _plan(cache, slots, layer, rows))
    return Call("rescale", both, cache)


def _plan(
    cache: Cache, slots: Buffer | None, layer: Buffer | None, rows: list[Buffer]
) -> plan.Quantize:
    planned = plan.quantize(cache, slots, layer, rows)
    limit = MAX_INDEX * (plan.CHUNK // 2 if planned.chunked else 1)
    if (values := max(int(np.prod(x.shape)) for x in rows)) > limit:
        raise ValueError(f"one call converts at most {limit} values, got {values}; use fewer slots")
    return planned
