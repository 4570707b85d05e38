"""The indexer without jaxkv: plain JAX, and DeepGEMM's scores followed by SGLang's top-k.

Both read `INDEX_FP8` pages. `libraries.py` says where to get the latter two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.baselines import libraries
from benchmarks.baselines.libraries import Timed, replay
from benchmarks.harness.workload import PAGE

WIDTH = 128


def _codes_and_scales(pages: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of `[..., M, bytes]` pages, as `[..., M * PAGE, WIDTH]` and `[..., M * PAGE]`."""
    rows = pages.shape[:-2]
    codes = pages[..., : PAGE * WIDTH].view(jnp.float8_e4m3fn).reshape(*rows, -1, WIDTH)
    return codes, pages[..., PAGE * WIDTH :].view(jnp.float32).reshape(*rows, -1)


def plain_select(
    query: jax.Array,
    weights: jax.Array,
    pages: jax.Array,
    tables: jax.Array,
    counts: jax.Array,
    k: int,
) -> jax.Array:
    codes, scales = _codes_and_scales(pages[tables])
    operands = query.astype(jnp.bfloat16), codes.astype(jnp.bfloat16)
    products = jnp.einsum("bthd,bsd->bths", *operands, preferred_element_type=jnp.float32)
    scores = (weights[..., None] * jax.nn.relu(products)).sum(2) * scales[:, None]
    visible = jnp.arange(scores.shape[-1]) < counts[..., None]
    best, positions = jax.lax.top_k(jnp.where(visible, scores, -jnp.inf), k)
    return jnp.where(best > -jnp.inf, positions, -1)


def available() -> bool:
    return libraries.has(libraries.DEEP_GEMM) and libraries.has(libraries.TOP_K)


@functools.cache
def _sglang() -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(f"{libraries.folder()}/{libraries.TOP_K}")


def _chooser(counts: Any, k: int) -> Callable[[Any], Any]:
    """SGLang's top-k of rows of these lengths. Its plan is made beforehand."""
    import tvm_ffi

    kernels, plan = _sglang(), counts.new_zeros(len(counts) + 1, 2)
    kernels.plan(counts, plan, -1)

    def choose(scores: Any) -> Any:
        positions = counts.new_empty(len(counts), k)
        with tvm_ffi.use_torch_stream():
            kernels.select(scores, counts, None, positions, PAGE, plan, None)
        return positions

    return choose


def sglang_top_k(calls: Sequence[jax.Array], k: int) -> Timed:
    import torch

    rows, width = calls[0].shape
    choose = _chooser(torch.full((rows,), width, dtype=torch.int32, device="cuda"), k)
    return replay([functools.partial(choose, torch.from_dlpack(x)) for x in calls])


def deep_gemm_select(calls: Sequence[tuple[jax.Array, ...]], k: int) -> Timed:
    """Schedules are made beforehand. So is the gather of the keys that its prefill kernel needs.

    Args:
        calls: As for `plain_select`, with an e4m3 query. More than two tokens need a batch of one.
    """
    import deep_gemm
    import torch

    def tensor(x: jax.Array) -> Any:
        if x.dtype == jnp.float8_e4m3fn:
            return tensor(x.view(jnp.uint8)).view(torch.float8_e4m3fn)
        return torch.from_dlpack(x.block_until_ready())

    def prepare(arrays: tuple[jax.Array, ...]) -> Callable[[], Any]:
        query, weights, pages, tables, counts = map(tensor, arrays)
        weights, ends = weights.flatten(0, 1), counts.flatten()
        rest: tuple[Any, ...]
        if query.shape[1] <= 2:
            plan = deep_gemm.get_paged_mqa_logits_metadata(counts, PAGE, deep_gemm.get_num_sms())
            paged = pages.view(len(pages), PAGE, 1, -1), weights, counts, tables.clamp(min=0)
            kernel, rest = deep_gemm.fp8_paged_mqa_logits, (*paged, plan, tables.shape[1] * PAGE)
        else:
            keys = tuple(map(tensor, _codes_and_scales(arrays[2][arrays[3][0]])))
            query, kernel = query[0], deep_gemm.fp8_mqa_logits
            rest = keys, weights, torch.zeros_like(ends), ends
        choose = _chooser(ends, k)
        return lambda: choose(kernel(query, *rest, clean_logits=False)).view(*counts.shape, k)

    return replay([prepare(arrays) for arrays in calls])
