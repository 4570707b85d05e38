"""FlashAttention-3 as vLLM builds it, and PyTorch's FlashAttention-2, on jaxkv's own inputs.

`libraries.py` says where to get the former.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.baselines import libraries
from benchmarks.baselines.libraries import Timed, replay

Arrays = tuple[jax.Array, ...]


def available() -> bool:
    return libraries.has(libraries.FLASH_ATTENTION)


def paged(calls: Sequence[Arrays], *, fp8: bool = False, splits: int = 0) -> Timed:
    """FlashAttention-3. Its schedule is made beforehand, from lengths that the host knows.

    Args:
        calls: `(query, keys, values, tables, lengths, starts)`, with pools `[blocks, S, H, D]`.
        fp8: Rounds the query, keys and values to FP8 first.
        splits: Of each sequence's keys; 0 lets it choose.
    """
    import torch

    kernels = libraries.operators(libraries.FLASH_ATTENTION)

    def invoke(function: Any, options: dict[str, Any]) -> Any:
        return function(*[options.get(x.name) for x in function.default._schema.arguments])

    def prepare(arrays: Arrays) -> Callable[[], Any]:
        *floats, tables, lengths, starts = map(torch.from_dlpack, arrays)
        query, keys, values = (x.to(torch.float8_e4m3fn) if fp8 else x for x in floats)
        options = {
            "q": query,
            "k": keys,
            "v": values,
            "qkv_dtype": query.dtype,
            "num_heads": query.shape[1],
            "num_heads_k": keys.shape[2],
            "headdim": keys.shape[3],
            "headdim_v": values.shape[3],
            "page_size": keys.shape[1],
            "page_table": tables.clamp(min=0),
            "batch_size": len(lengths),
            "seqused_k": lengths,
            "max_seqlen_k": int(lengths.max()),
            "cu_seqlens_q": starts,
            "max_seqlen_q": int(starts.diff().max()),
            "softmax_scale": keys.shape[3] ** -0.5,
            "num_splits": splits,
            **_PLAIN_CAUSAL,
        }
        options["scheduler_metadata"] = invoke(kernels.get_scheduler_metadata, options)
        return lambda: invoke(kernels.fwd, options)[0]

    return replay([prepare(arrays) for arrays in calls])


_PLAIN_CAUSAL = {
    "is_causal": True,
    "cp_world_size": 1,
    "softcap": 0.0,
    **dict.fromkeys(("window_size_left", "window_size_right"), -1),
    **dict.fromkeys(("has_softcap", "is_rotary_interleaved"), False),
    **dict.fromkeys(("cp_rank", "max_seqlen_k_new", "sm_margin"), 0),
}


def unpaged(calls: Sequence[Arrays]) -> Timed:
    """FlashAttention-2 on one whole prompt, whose pages are gathered beforehand."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def prepare(arrays: Arrays) -> Callable[[], Any]:
        query, keys, values, tables = map(torch.from_dlpack, arrays[:4])
        tokens = (query, keys[tables[0]].flatten(0, 1), values[tables[0]].flatten(0, 1))
        by_head = [x.transpose(0, 1)[None] for x in tokens]
        attention = torch.nn.functional.scaled_dot_product_attention
        return lambda: attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(0, 1)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return replay([prepare(arrays) for arrays in calls])
