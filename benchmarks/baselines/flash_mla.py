"""FlashMLA as vLLM builds it, reading jaxkv's own arrays in place.

`libraries.py` says where to get it. Its decode kernels' schedules are made beforehand.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.baselines import libraries
from benchmarks.baselines.libraries import Timed

BLOCK, VALUE_DIM = 64, 512
_PACKED_ROW_BYTES = {576: 656, 512: 584}  # It tells `DSV32_656` from `DSV4_584` by the query.

Call = Callable[[], Any]


def available() -> bool:
    return libraries.has(libraries.FLASH_MLA)


def dense(
    query: jax.Array, pool: jax.Array, batches: Sequence[Sequence[jax.Array]], scale: float
) -> Timed:
    """Causal attention of `[B, T, Hq, D]`, with a call for each `(tables, lengths)`."""
    kernel = libraries.operators(libraries.FLASH_MLA).dense_decode_fwd
    q, pages = _shared(query), _shared(pool)

    def prepare(batch: Sequence[jax.Array]) -> Call:
        tables, lengths = map(_shared, batch)
        arguments = q, pages, VALUE_DIM, lengths, tables.clamp(min=0), scale, query.shape[1] > 1
        _, _, *schedule = kernel(*arguments, None, None, None)
        return lambda: kernel(*arguments, *schedule, None)[0]

    return _replay(list(map(prepare, batches)), query)


def sparse(
    query: jax.Array, pool: jax.Array, batches: Sequence[Sequence[jax.Array]], scale: float
) -> Timed:
    """A call for each `(slots,)`. Its decode kernel reads packed pages, its prefill bfloat16.

    Both take only 64 or 128 heads, so others are padded, outside the timed calls.
    """
    kernels, (*_, heads, width) = libraries.operators(libraries.FLASH_MLA), query.shape
    padded = jnp.pad(query, [(0, 0), (0, 0), (0, -heads % 64), (0, 0)])
    q, pages = _shared(padded), _shared(pool)

    def decode(slots: Any) -> Call:
        row = _PACKED_ROW_BYTES[width]
        arguments = q, pages[:, : BLOCK * row].unflatten(1, (BLOCK, 1, row)), slots, None, None
        rest = None, None, None, VALUE_DIM, scale, None
        _, _, *schedule = kernels.sparse_decode_fwd(*arguments, None, None, *rest)
        return lambda: kernels.sparse_decode_fwd(*arguments, *schedule, *rest)[0]

    def prefill(slots: Any) -> Call:
        arguments = q.flatten(0, 1), pages.flatten(0, 1), slots.flatten(0, 1).unsqueeze(1)
        return lambda: kernels.sparse_prefill_fwd(*arguments, scale, VALUE_DIM, None, None, None)[0]

    prepare = decode if pool.dtype == jnp.uint8 else prefill
    seconds, output = _replay([prepare(_shared(slots)) for (slots,) in batches], padded)
    return seconds, output[:, :, :heads]


def _shared(array: jax.Array) -> Any:
    import torch

    return torch.from_dlpack(array.block_until_ready())


def _replay(calls: Sequence[Call], query: jax.Array) -> Timed:
    """Outputs come back flat, as JAX may refuse the strides of their axes of length 1."""

    def flat(call: Call) -> Call:
        return lambda: call().flatten()

    seconds, output = libraries.replay(list(map(flat, calls)))
    return seconds, output.reshape(*query.shape[:-1], VALUE_DIM)
