"""Plans attention that reads the pages in place."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.kv_view import KvView, kv_views

MOST_TOKENS = 8
HEAD_STEP, WIDEST_HEAD = 16, 256
"""`kHeadStep` and `kWidestHead` in cc/core/attend.h."""
QUERIES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16)))
CODES = (*QUERIES, *map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8)))

_ROWS = 8  # query rows of one head that a warp serves, at the least
_BUSY_WARPS = 2048  # enough for the largest GPUs
_LEAST_SHARE = 16  # tokens


class Options(NamedTuple):
    scale: float
    window: int
    soft_cap: float  # 0 for none


class Attention(NamedTuple):
    """`Attention` in cc/core/attend.h."""

    key: KvView
    value: KvView
    block_size: int
    batch: int
    tokens: int
    group: int
    table_width: int
    scale: float
    window: int
    soft_cap: float
    type: np.dtype
    workers: int
    layers: Buffer | None
    tables: Buffer
    lengths: Buffer
    query: Buffer
    output: Buffer
    scratch: Buffer


def attention(
    query: Buffer,
    cache: Cache,
    tables: Buffer,
    lengths: Buffer,
    layer: Buffer | None,
    output: Buffer,
    options: Options,
) -> Attention | None:
    """None for a call that the kernel does not serve."""
    spec, (batch, tokens, heads, _) = cache.spec, query.shape
    if tokens > MOST_TOKENS or query.dtype not in QUERIES or cache.arrays[0].dtype not in CODES:
        return None
    key, value = kv_views(cache)
    if not (_is_readable(key) and _is_readable(value)):
        return None

    # Scratch bounds the workers. The launch takes as many of them as its GPU holds at once.
    group, capacity = heads // spec.num_heads, tables.shape[1] * spec.block_size
    units = spec.num_heads * -(-tokens * group // _ROWS)
    workers = min(-(-_BUSY_WARPS // units), batch * -(-capacity // _LEAST_SHARE))
    floats = workers * 2 * tokens * heads * (value.width + 4) + 2 * batch
    return Attention(
        key=key,
        value=value,
        block_size=spec.block_size,
        batch=batch,
        tokens=tokens,
        group=group,
        table_width=tables.shape[1],
        **options._asdict(),
        type=query.dtype,
        workers=workers,
        layers=layer,
        tables=tables,
        lengths=lengths,
        query=query,
        output=output,
        scratch=Buffer((floats,), np.dtype(np.float32)),
    )


def _is_readable(part: KvView) -> bool:
    """Whether each row is one run of 16-byte words that fits a warp's registers."""
    codes = part.codes
    strides = (digit.stride for digit in (codes.layer, codes.head, *codes.slot))
    return (
        part.width % HEAD_STEP == 0
        and part.width <= WIDEST_HEAD
        and codes.column == ((part.width, part.code.itemsize),)
        and all(offset % 16 == 0 for offset in (codes.address.base, *strides))
    )
