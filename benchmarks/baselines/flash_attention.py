"""FlashAttention-3 as vLLM builds it, and PyTorch's FlashAttention-2, on jaxkv's own inputs.

    pip download --no-deps vllm==0.26.0  # built for PyTorch 2.11 and CUDA 13
    unzip -j vllm-0.26.0-*.whl '*/_vllm_fa3_C.abi3.so' -d build
    python -m benchmarks prefill --flash-attention build/_vllm_fa3_C.abi3.so

PyTorch is imported only after `use`. Each kernel is replayed in a CUDA graph, on jaxkv's clock.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.timing import time_launches

Timed = tuple[float, jax.Array]
"""Seconds per call, and the first call's output."""

Arrays = tuple[jax.Array, ...]

_in_use = False


def use(library: Path | None) -> None:
    global _in_use
    if _in_use := library is not None:
        import torch

        torch.ops.load_library(library)


def available() -> bool:
    return _in_use


def paged(calls: Sequence[Arrays], *, fp8: bool = False, splits: int = 0) -> Timed:
    """FlashAttention-3. Its schedule is made beforehand, from lengths that the host knows.

    Args:
        calls: `(query, keys, values, tables, lengths, starts)`, with pools `[blocks, S, H, D]`.
        fp8: Rounds the query, keys and values to FP8 first.
        splits: Of each sequence's keys; 0 lets it choose.
    """
    import torch

    kernels = torch.ops._vllm_fa3_C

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

    return _replay([prepare(arrays) for arrays in calls])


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
        return _replay([prepare(arrays) for arrays in calls])


def _replay(calls: Sequence[Callable[[], Any]]) -> Timed:
    import torch

    calls[0]()  # One-time set-up cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [call() for call in calls]
    seconds = time_launches(graph.replay, torch.cuda.synchronize) / len(calls)
    return seconds, jnp.from_dlpack(outputs[0].contiguous()).copy().block_until_ready()
