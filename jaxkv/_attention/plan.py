"""Plans attention that reads the pages in place: its kernel, and its scratch."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxkv._attention import kernels
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.kv_view import KvView, kv_views
from jaxkv._xla.call import Call

MAX_MASK_WIDTH = 128
"""32 times `kMaskWords` in cc/attention/params.h."""

_SCHEDULE_BYTES = 128  # `kScheduleBytes` there
_SEGMENT = 2048  # `kSegment` in cc/attention/schedule.h
_SCRATCH_BYTES = 32 << 20  # for partial results, and again for carries


class Operands(NamedTuple):
    """Arrays while tracing, and buffers while planning. A traced scalar may be one for each row."""

    query: Any
    tables: Any
    lengths: Any  # None if the tables list slots, all of which a sequence has
    layers: Any
    starts: Any
    masks: Any
    sinks: Any
    scales: Any
    windows: Any


class Options(NamedTuple):
    scale: float
    window: int
    soft_cap: float  # 0 for none
    mask_width: int
    value_dim: int
    batch_invariant: bool
    return_lse: bool
    first_kernel: str


class Attention(NamedTuple):
    """`AttentionParams` in cc/attention/params.h."""

    kernel: str
    key: KvView
    value: KvView | None
    value_dim: int
    block_size: int
    batch: int
    num_tokens: int
    decode_tokens: int
    group: int
    table_width: int
    scale: float
    window: int
    soft_cap: float
    mask_width: int
    batch_invariant: bool
    dtype: np.dtype
    query: Buffer
    tables: Buffer
    lengths: Buffer | None
    layers: Buffer | None
    starts: Buffer | None
    masks: Buffer | None
    sinks: Buffer | None
    scales: Buffer | None
    windows: Buffer | None
    output: Buffer
    lse: Buffer | None
    schedule: Buffer
    partial_rows: int
    partials: Buffer
    decode_rows: int
    decode_partials: Buffer
    carry_rows: int
    carries: Buffer


def attend(cache: Cache, operands: Operands, *, options: Options) -> Call:
    spec, query, (batch, table_width) = cache.spec, operands.query, operands.tables.shape
    num_tokens, group = math.prod(query.shape[:-2]), query.shape[-2] // spec.num_heads
    capacity = table_width * (spec.block_size if operands.lengths else 1)
    rows = num_tokens * query.shape[-2]
    if capacity >= 2**30 or batch * (capacity + 512) >= 2**34:
        raise ValueError(
            f"{'block_tables' if operands.lengths else 'slots'} has room for {batch} rows of "
            f"{capacity} tokens, but must stay below 2**30 tokens in a row and 2**34 in all; "
            "narrow it, or split the batch"
        )
    if rows > 2**30:
        raise ValueError(f"query may have 2**30 tokens times heads, got {rows}; split the batch")

    views, tokens = kv_views(cache), None if operands.starts else query.shape[1]
    masked = operands.masks is not None
    work = num_tokens * -(-query.shape[-2] // 16) * 16 * capacity
    request = kernels.Request(
        query.dtype, tokens, masked, options.batch_invariant, views, options.value_dim, work
    )
    kernel = kernels.choose(request, options.first_kernel)

    # Kernels split the work no further than scratch allows. These sizes serve the largest GPUs.
    width = (options.value_dim + 11) // 8 * 8
    most_rows = max(_SCRATCH_BYTES // 4 // width, 128)
    decode_tokens = splits = partial_rows = 0
    if kernel == "decode":  # In a flat batch, it takes the sequences that fill at most 8 rows.
        decode_tokens, warps = (tokens, 2048) if tokens else (max(8 // group, 1), 4096)
        splits = -(-warps // (spec.num_heads * -(-decode_tokens * group // 8)))
    elif "latent" in kernel and spec.num_heads == 1 and kernels.are_decodes(request):
        decode_tokens = tokens or min(max(64 // group, 1), 8)
        splits = min(-(-144 * 64 // max(decode_tokens * group, 32)), batch * -(-capacity // 32))
    splits = min(splits, batch * -(-capacity // 16))
    decode_rows = 2 * splits * decode_tokens * query.shape[-2]  # Two may be unfinished.
    if not (decode_tokens and tokens):
        partial_rows = min(rows * min(capacity // 64, 128), most_rows)
    carry_rows = 0
    if options.batch_invariant and capacity > _SEGMENT:  # A tile for each thread block.
        tiles = batch * spec.num_heads + rows // 64
        carry_rows = min(128 * tiles * -(-capacity // _SEGMENT), 40960, most_rows)

    def floats(*shape: int, by_head: bool = False) -> Buffer:
        return Buffer(shape, np.dtype(np.float32), by_head=by_head)

    output = Buffer((*query.shape[:-1], options.value_dim), query.dtype, by_head=True)
    lse = floats(*query.shape[:-1], 1, by_head=True) if options.return_lse else None
    plan = Attention(
        kernel=kernel,
        key=views[0],
        value=views[1] if len(views) > 1 else None,
        value_dim=options.value_dim,
        block_size=spec.block_size,
        batch=batch,
        num_tokens=num_tokens,
        decode_tokens=decode_tokens,
        group=group,
        table_width=table_width,
        scale=options.scale,
        window=options.window,
        soft_cap=options.soft_cap,
        mask_width=options.mask_width,
        batch_invariant=options.batch_invariant,
        dtype=query.dtype,
        **operands._asdict(),
        output=output,
        lse=lse,
        schedule=floats(batch + 1, _SCHEDULE_BYTES // 4),
        partial_rows=partial_rows,
        partials=floats(max(partial_rows, 1), width),
        decode_rows=decode_rows,
        decode_partials=floats(max(decode_rows, 1), width),
        carry_rows=carry_rows,
        carries=floats(max(carry_rows, 1), width),
    )
    # The call's name shows in a lowered program whether it runs on tensor cores.
    fast = None if kernel == "generic" else "attend"
    slow = kernels.why_slow(request)
    return Call("generic_attend", plan, (output, lse), gpu_target=fast, gpu_warning=slow)
