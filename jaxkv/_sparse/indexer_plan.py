"""Plans `top_k` and `select`: the kernel that scores, and its scratch."""

import contextvars
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.kv_view import KvView, kv_views
from jaxkv._cache.view import alignment
from jaxkv._xla.call import Call

_UNIT, _ROUND_TOKENS = 128, 1024  # `kUnit` and `kRoundTokens` in cc/indexer/params.h
_SCRATCH_BYTES = 480 << 20
_INT32 = np.dtype(np.int32)

KERNELS = ("tensor_cores", "tensor_cores_sm80", "generic")
"""`Kernel` in cc/indexer/params.h. The second is what the first runs on any GPU but Hopper."""

first_choice = contextvars.ContextVar("first_choice", default=KERNELS[0])
"""For tests: calls that are traced while it is set pass over the earlier kernels."""


class TopK(NamedTuple):
    """`TopKParams` in cc/indexer/params.h."""

    rows: int
    width: int
    k: int
    bits: int
    mantissa_bits: int
    scores: Buffer
    positions: Buffer


def top_k(scores: Buffer, *, k: int) -> Call:
    (rows, width), number = scores.shape, jnp.finfo(scores.dtype)
    positions = Buffer((rows, k), _INT32)
    return Call(
        "top_k", TopK(rows, width, k, number.bits, number.nmant, scores, positions), positions
    )


class Operands(NamedTuple):
    """Arrays while tracing, and buffers while planning. The layer may be one for each row."""

    query: Any
    weights: Any
    tables: Any
    counts: Any
    layers: Any
    starts: Any


class Select(NamedTuple):
    """`SelectParams` in cc/indexer/params.h."""

    kernel: str
    keys: KvView
    block_size: int
    batch: int
    num_tokens: int
    heads: int
    table_width: int
    k: int
    dtype: np.dtype
    query: Buffer
    weights: Buffer
    tables: Buffer
    counts: Buffer
    layers: Buffer | None
    starts: Buffer | None
    positions: Buffer
    round_tokens: int
    scores: Buffer
    scored: Buffer


def select(cache: Cache, operands: Operands, *, k: int, first_kernel: str) -> Call:
    query, (batch, table_width), (keys,) = operands.query, operands.tables.shape, kv_views(cache)
    num_tokens, capacity = math.prod(query.shape[:-2]), table_width * cache.spec.block_size
    if capacity > 2**26:
        raise ValueError(
            f"block_tables has room for {capacity} entries in a row, but may have 2**26; narrow it"
        )
    # Tokens are scored in rounds of equal size, as many at a time as scratch holds.
    score_width = capacity + -capacity % _UNIT
    rounds = -(-num_tokens // min(_SCRATCH_BYTES // 4 // score_width, _ROUND_TOKENS))
    round_tokens = -(-num_tokens // rounds)

    unmet = _unmet_needs(query, keys)
    positions = Buffer((*query.shape[:-2], k), _INT32)
    plan = Select(
        kernel="generic" if unmet else first_kernel,
        keys=keys,
        block_size=cache.spec.block_size,
        batch=batch,
        num_tokens=num_tokens,
        heads=query.shape[-2],
        table_width=table_width,
        k=k,
        dtype=query.dtype,
        **operands._asdict(),
        positions=positions,
        round_tokens=round_tokens,
        scores=Buffer((round_tokens, score_width), np.dtype(np.float32)),
        scored=Buffer((round_tokens,), _INT32),
    )
    warning = (
        "jaxkv.sparse.select has no tensor-core kernel for this call, so it runs several times "
        f"slower. That kernel needs {', and '.join(unmet)}"
    )
    # The call's name shows in a lowered program whether it runs on tensor cores.
    fast = None if plan.kernel == "generic" else "select"
    slow = warning if unmet else None
    return Call("generic_select", plan, positions, gpu_target=fast, gpu_warning=slow)


def _unmet_needs(query: Buffer, keys: KvView) -> list[str]:
    """Of the tensor cores. `tensor_cores_serve` in cc/indexer/launch.cu has the same rules."""
    codes = keys.codes
    needs = {
        "a `query` in e4m3, bfloat16 or float16": query.dtype != jnp.float32,
        "a `query` of at most 64 heads": query.shape[-2] <= 64,
        "a cache whose `format` is not float32 or e5m2": (
            keys.code not in (jnp.float32, jnp.float8_e5m2)
        ),
        "a `query` other than float16 for a bfloat16 cache": (
            query.dtype != jnp.float16 or keys.code != jnp.bfloat16
        ),
        "a `width` of 32, 64, 96 or 128": keys.width in (32, 64, 96, 128),
        "a `layout` other than the x-packed ones": len(codes.column) <= 1,
        "padded `arrays` whose pages are a multiple of 4 bytes": (
            alignment(codes.address.base, codes.layer, *codes.slot) >= 4
        ),
    }
    return [text for text, holds in needs.items() if not holds]
