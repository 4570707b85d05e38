"""Plans a store or load that changes the number type."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.kv_view import KvView, kv_views

CHUNK = 16
"""`kChunk` in cc/tokens/params.h."""

MAX_UNINDEXED = 256
"""`kMaxUnindexed` there: the most rows of a per-block store that needs no index."""


class Operand(NamedTuple):
    kv: KvView
    values: Buffer


class Quantize(NamedTuple):
    """`QuantizeParams` in cc/tokens/params.h."""

    rows: int
    slots: Buffer | None
    layers: Buffer | None
    dtype: np.dtype
    chunked: bool
    operands: list[Operand]


class BlockIndex(NamedTuple):
    """`BlockIndex` in cc/tokens/block_index.h."""

    rows: int
    block_size: int
    num_slots: int
    table_log2: int
    buffer: Buffer


class IndexBlocks(NamedTuple):
    table: BlockIndex
    slots: Buffer


class Rescale(NamedTuple):
    table: BlockIndex | None  # None for a store that searches its own slots
    block_size: int
    quantize: Quantize


def quantize(
    cache: Cache, slots: Buffer | None, layer: Buffer | None, values: Sequence[Buffer]
) -> Quantize:
    """Between `cache` and float arrays `[rows, H, width]` of one type."""
    views = kv_views(cache)
    # A chunk's columns must be evenly spaced.
    columns = CHUNK // cache.spec._format.codes_per_element
    chunked = all(x.codes.column and x.codes.column[0].size % columns == 0 for x in views)
    operands = list(map(Operand, views, values))
    return Quantize(values[0].shape[0], slots, layer, values[0].dtype, chunked, operands)


def block_index(rows: int, block_size: int, num_slots: int) -> BlockIndex:
    """Its table has room for each slot and each block at half load."""
    table_log2 = (rows - 1).bit_length() + 2
    # Whole 8-byte entries, so that each index of a stack that `vmap` makes is aligned.
    buffer = Buffer((2 * ((1 << table_log2) + 1 + rows // 2),), np.dtype(np.uint32))
    return BlockIndex(rows, block_size, num_slots, table_log2, buffer)
