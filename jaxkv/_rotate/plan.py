"""Plans QK norm and RoPE, with the store where one kernel can do it all."""

from typing import Any, NamedTuple

import numpy as np

from jaxkv._cache.arguments import MAX_INDEX
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache, on_host
from jaxkv._cache.format import PLAIN_FLOATS
from jaxkv._cache.kv_view import KvView, kv_views
from jaxkv._cache.view import Address
from jaxkv._xla.call import Call

PIECE = 8
"""`kPiece` in cc/rotate/params.h."""
MAX_SCATTERED = 512
"""Tokens times heads in an x-packed layout, whose V this kernel writes a byte at a time. For more,
`store`'s transposes save more time than their launch takes."""


class Operands(NamedTuple):
    """A row for each token. Without `slots`, Q and K are only rotated."""

    heads: Any  # one fused array `[rows, Hq + 2 * H, D]`, or Q, K and any V
    cos: Any
    sin: Any
    norms: Any
    slots: Any = None
    layers: Any = None


class Part(NamedTuple):
    """`Part` in cc/rotate/params.h."""

    source: Address
    row_bytes: int
    heads: int
    width: int
    pairs: int
    weights: Buffer | None
    output: Buffer | None
    kv: KvView | None
    slots: Buffer | None
    layers: Buffer | None


class Rotate(NamedTuple):
    """`RotateParams` in cc/rotate/params.h."""

    rows: int
    dtype: np.dtype
    angle_dtype: np.dtype
    weight_dtype: np.dtype
    cos: Buffer | None
    sin: Buffer | None
    eps: float
    interleaved: bool
    parts: list[Part]


def can_store(cache: Cache, rows: int, rotated: int) -> bool:
    """Whether the kernel that rotates so many values of a head can also write this cache."""
    spec, format = cache.spec, cache.spec._format
    if on_host(cache.arrays[0]):  # XLA refuses a call with results in both memories.
        return False
    if spec._per == "block" or (spec._plain and format.code not in PLAIN_FLOATS):
        return False
    x_packed, x = "D/x" in spec.layout._arrays[0], 16 // format.code.itemsize
    if x_packed and (x < PIECE or rows * spec.num_heads > MAX_SCATTERED):
        return False
    # A thread has a piece from each half of the values that rotate, or of the rest, and no group
    # that shares a scale may span two halves. A warp holds a whole head.
    unit = 2 * (format.group or PIECE)
    return all(n % unit == 0 and n <= 64 * PIECE for n in (rotated, *spec._widths))


def rotate(cache: Cache, x: Operands, *, interleaved: bool, eps: float) -> Call:
    """Gives the cache and the query, or without slots the query and the key."""
    heads, (rows, first_heads, _), dtype = cache.spec.num_heads, x.heads[0].shape, x.heads[0].dtype
    if rows * sum(array.shape[1] for array in x.heads) > MAX_INDEX // 2:
        raise ValueError(f"qkv may have 2**30 tokens times heads, got {x.heads}; split the batch")
    # For each part, its array, its first head there, and its heads.
    spans = [(array, 0, array.shape[1]) for array in x.heads]
    if len(spans) == 1:
        key = first_heads - 2 * heads
        spans = [(x.heads[0], *span) for span in ((0, key), (key, heads), (key + heads, heads))]
    views = [None, *kv_views(cache)] if x.slots else [None, None]
    weights, pairs = [*(x.norms or (None, None)), None], x.cos.shape[1]

    parts = []
    for at, ((array, first, count), kv) in enumerate(zip(spans, views)):
        width = array.shape[2]
        head_bytes = width * dtype.itemsize
        # A lone KV head is on every device, while the query's heads may be split.
        output = None if kv else Buffer((rows, count, width), dtype, by_head=at == 0 or heads > 1)
        part = Part(
            source=Address(array, first * head_bytes),
            row_bytes=array.shape[1] * head_bytes,
            heads=count,
            width=width,
            pairs=pairs if at < 2 else 0,
            weights=weights[at],
            output=output,
            kv=kv,
            slots=x.slots if kv else None,
            layers=x.layers if kv else None,
        )
        parts.append(part)
    plan = Rotate(
        rows=rows,
        dtype=dtype,
        angle_dtype=x.cos.dtype,
        weight_dtype=x.norms[0].dtype if x.norms else dtype,
        cos=x.cos if pairs else None,
        sin=x.sin if pairs else None,
        eps=eps,
        interleaved=interleaved,
        parts=parts,
    )
    query, key = parts[0].output, parts[1].output
    unstored: Any = (x.heads[0], query) if len(x.heads) > 1 else ()
    return Call("rotate", plan, (cache, query) if x.slots else (query, key), unstored=unstored)
