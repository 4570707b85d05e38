"""Plans a store or load that changes the number type."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkv._cache import view
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.view import Address, Axis, Digit, View, alignment, merge
from jaxkv._xla.call import optional
from jaxkv.formats import Packed, Scaled

VALUES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
"""The types that kernels encode from and decode to."""
QMAX = {
    np.dtype(jnp.float8_e4m3fn): 448.0,
    np.dtype(jnp.float8_e5m2): 57344.0,
    np.dtype(jnp.int8): 127.0,
    np.dtype(jnp.float4_e2m1fn): 6.0,
}
CODES = (*VALUES, *QMAX)
"""`Code` in cc/core/codec.h."""
SCALES = (np.dtype(jnp.float32), np.dtype(jnp.float8_e8m0fnu))
"""`Scale` in cc/core/format.h, after `kNone`."""
CHUNK = 16
"""`kChunk` in cc/core/coding.h."""
SCALED_FLOOR = 1e-6


class SlotView(NamedTuple):
    """`View` in cc/core/address.h."""

    layer: Digit
    head: Digit
    slot: Axis
    column: Axis
    address: Address


class Part(NamedTuple):
    """`Part` in cc/core/format.h."""

    code: int
    scale: int
    computed: bool
    power_of_two: bool
    whole: bool
    width: int
    coded: int
    tail: int
    group: int
    floor: float
    qmax: float
    codes: SlotView
    scales: SlotView | None


class Operand(NamedTuple):
    part: Part
    values: Buffer


class Coding(NamedTuple):
    """`Coding` in cc/core/coding.h."""

    rows: int
    slots: tuple[Buffer, ...]
    layers: tuple[Buffer, ...]
    value: int
    chunked: bool
    operands: list[Operand]


class BlockIndex(NamedTuple):
    """`BlockIndex` in cc/core/block_index.h."""

    rows: int
    block_size: int
    num_slots: int
    table_log2: int
    buffer: Buffer


class Indexing(NamedTuple):
    table: BlockIndex
    slots: tuple[Buffer, ...]


class Rescaling(NamedTuple):
    table: BlockIndex
    coding: Coding


def coding(
    cache: Cache, slots: Buffer | None, layer: Buffer | None, values: Sequence[Buffer]
) -> Coding:
    """Between `cache` and arrays `[rows, H, width]` of one type in `VALUES`."""
    operands = list(map(Operand, parts(cache), values))
    value = VALUES.index(values[0].dtype)
    rows = values[0].shape[0]
    return Coding(rows, optional(slots), optional(layer), value, is_chunked(cache), operands)


def is_chunked(cache: Cache) -> bool:
    """Whether rows split into chunks whose columns are evenly spaced."""
    columns = (merge(codes.column) or (Digit(),) for codes, _ in view.parts(cache))
    return all(column[0].size % CHUNK == 0 for column in columns)


def parts(cache: Cache) -> list[Part]:
    """Of K and any V."""
    chunk = CHUNK if is_chunked(cache) else 1
    return [
        _part(cache, *views, width, chunk)
        for views, width in zip(view.parts(cache), cache.spec._widths)
    ]


def block_index(rows: int, block_size: int, num_slots: int) -> BlockIndex:
    """Its table has room for each slot and each block at half load."""
    table_log2 = (rows - 1).bit_length() + 2
    buffer = Buffer(((2 << table_log2) + 1 + rows,), np.dtype(np.uint32))
    return BlockIndex(rows, block_size, num_slots, table_log2, buffer)


def _part(cache: Cache, codes: View, scales: View | None, width: int, chunk: int) -> Part:
    format = cache.spec.format
    code, group, coded, tail, floor = codes.dtype, width, width, 0, SCALED_FLOOR
    computed = scales is not None and not cache.spec._static
    power_of_two = isinstance(format, Scaled) and format.power_of_two
    if isinstance(format, Packed):
        code, group, floor = np.dtype(format._code), format._group, format._floor
        coded, tail = width - format._tail, format._data_bytes - 2 * format._tail
        power_of_two = True

    def aligned(x: View) -> int:
        return alignment(x.base, x.layer, x.head, *x.slot, *merge(x.column)[1:])

    contiguous = codes.column[0].stride == code.itemsize and aligned(codes) == 16
    whole = (chunk == 1 or contiguous) and not (scales and aligned(scales) % scales.dtype.itemsize)
    return Part(
        code=CODES.index(code),
        scale=1 + SCALES.index(scales.dtype) if scales else 0,
        computed=computed,
        power_of_two=power_of_two,
        whole=whole,
        width=width,
        coded=coded,
        tail=tail,
        group=group,
        floor=floor,
        qmax=QMAX.get(code, 1.0),
        codes=_by_slot(codes),
        scales=_by_slot(scales) if scales else None,
    )


def _by_slot(x: View) -> SlotView:
    return SlotView(x.layer, x.head, x.slot, merge(x.column), x.address)
