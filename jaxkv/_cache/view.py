"""Layouts and formats as strides: where each layer, block, token, head and column lies."""

import math
from typing import NamedTuple

import numpy as np

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.format import Page
from jaxkv._cache.spec import ArraySpec


class Digit(NamedTuple):
    """One digit of an index: how many values it takes, and the bytes between two of them."""

    size: int = 1
    stride: int = 0


Axis = tuple[Digit, ...]
"""The digits of an index, least significant first."""


class Address(NamedTuple):
    buffer: Buffer
    base: int


class View(NamedTuple):
    """One strided region of a buffer. An axis that shares one value has stride 0."""

    buffer: Buffer
    base: int
    dtype: np.dtype
    layer: Digit
    block: Digit
    token: Axis
    head: Digit
    column: Axis

    @property
    def address(self) -> Address:
        return Address(self.buffer, self.base)

    @property
    def slot(self) -> Axis:
        return merge((*self.token, self.block))

    @property
    def width(self) -> int:
        return size_of(self.column)


def size_of(axis: Axis) -> int:
    return math.prod(digit.size for digit in axis)


def merge(axis: Axis) -> Axis:
    """The same offsets in the fewest digits."""
    merged: list[Digit] = []
    for digit in axis:
        if merged and digit.stride == merged[-1].size * merged[-1].stride:
            merged[-1] = Digit(merged[-1].size * digit.size, merged[-1].stride)
        elif digit.size > 1:
            merged.append(digit)
    return tuple(merged)


def alignment(*offsets: int | Digit) -> int:
    """The largest power of two up to 16 that divides these offsets and strides."""
    return math.gcd(16, *(x if isinstance(x, int) else x.stride * (x.size > 1) for x in offsets))


def parts(cache: Cache) -> list[tuple[View, View | None]]:
    """For K and any V, the codes and any scales."""
    spec = cache.spec
    if page := spec._format.page:
        return [_packed(cache, page)]
    arrays, scales = spec._arrays(cache.num_blocks), spec._scales(cache.num_blocks)
    views = []
    for part in range(len(spec._widths)):
        at = part % len(arrays)
        codes = _view(cache.arrays[at], arrays[at], part, cache._kind.flat)
        views.append((codes, _view(cache.scales[part], scales[part]) if scales else None))
    return views


def moving(cache: Cache) -> list[View]:
    """What travels with a token or a block: all but static scales and those inside a data row."""
    format = cache.spec._format
    apart = not (format.static or (format.page and format.page.inline))
    return [view for part in parts(cache) for view in part[: 1 + apart] if view]


def dense(buffer: Buffer) -> View:
    """An array `[rows, H, width]` or `[rows, layers, tokens, H, width]`, a block to a row."""
    rows, *middle, heads, width = buffer.shape
    digits, stride = [], buffer.dtype.itemsize
    for size in (width, heads, *reversed(middle or (1, 1)), rows):
        digits.append(Digit(size, stride))
        stride *= size
    column, head, token, layer, block = digits
    return View(buffer, 0, buffer.dtype, layer, block, (token,), head, (column,))


def _view(buffer: Buffer, array: ArraySpec, part: int = 0, flat: bool = False) -> View:
    strides: dict[str, int] = {}
    stride = array.dtype.itemsize
    for name in reversed([name for axis in array.axes for name in axis]):
        if flat and name == "P":
            stride = buffer.shape[-1] * array.dtype.itemsize
        strides[name] = stride
        stride *= array.sizes[name]

    def axis(name: str) -> Axis:
        names = (f"{name}%x", f"{name}/x") if f"{name}/x" in strides else (name,)
        return tuple(Digit(array.sizes[x], strides.get(x, 0)) for x in names)

    (layer,), (block,), token, (head,), column = map(axis, "LPSHD")
    return View(buffer, part * strides.get("2", 0), array.dtype, layer, block, token, head, column)


def _packed(cache: Cache, page: Page) -> tuple[View, View]:
    (buffer,), tokens, format = cache.arrays, cache.spec.block_size, cache.spec._format
    block = Digit(cache.num_blocks, buffer.shape[-1] if cache._kind.flat else page.nbytes(tokens))
    layer = Digit(cache.spec.num_layers or 1, block.size * block.stride)

    def rows(base: int, dtype: np.dtype, stride: int, width: int) -> View:
        column = Digit(width, dtype.itemsize)
        return View(buffer, base, dtype, layer, block, (Digit(tokens, stride),), Digit(), (column,))

    row, scale = page.row_bytes, np.dtype(format.scale)
    only_codes = row == cache.spec.head_dim  # as opposed to mixed rows and FP4
    codes = rows(0, format.code if only_codes else np.dtype(np.uint8), row, row)
    base, stride = (page.code_bytes, row) if page.inline else (tokens * row, page.scale_bytes)
    return codes, rows(base, scale, stride, page.scale_bytes // scale.itemsize)
