"""The folder of rivals' libraries that `--rivals` names. One that it lacks is left out of its rows.

They need a Hopper GPU, PyTorch 2.11 and CUDA 13. FlashAttention-3, FlashMLA and DeepGEMM come
ready-built in vLLM's wheel:

    pip download --no-deps vllm==0.26.0 sglang==1.0.1 apache-tvm-ffi==0.1.16
    mkdir -p build/rivals
    unzip -j vllm-*.whl '*/_vllm_fa3_C.abi3.so' '*/_flashmla_C.abi3.so' -d build/rivals
    unzip vllm-*.whl 'vllm/third_party/deep_gemm/*' -d build
    mv build/vllm/third_party/deep_gemm build/rivals

SGLang ships its top-k as source. Export two functions from it, in a file `topk.cu`:

    #include <tvm/ffi/function.h>
    #include "deepseek_v4/topk_v2.cuh"
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan, (sglang::TopKKernel<true>::plan));
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(select, (sglang::TopKKernel<true>::transform_paged));

Then compile that, and run the benchmark:

    unzip apache_tvm_ffi-*.whl -d build/rivals
    unzip sglang-*.whl 'sglang/kernels/jit/*' -d build
    JIT=build/sglang/kernels/jit FFI=build/rivals/tvm_ffi
    nvcc topk.cu -o build/rivals/topk.so -shared -Xcompiler=-fPIC -O3 -std=c++20 \\
        --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a -DSGL_CUDA_ARCH=900 \\
        -DSGL_TOPK_MODE=1 -I$JIT/include -I$JIT/csrc -I$FFI/include -L$FFI/lib -ltvm_ffi
    python -m benchmarks --rivals build/rivals

PyTorch is imported only when a rival is timed.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.timing import time_launches

FLASH_ATTENTION, FLASH_MLA = "_vllm_fa3_C.abi3.so", "_flashmla_C.abi3.so"
DEEP_GEMM, TOP_K = "deep_gemm", "topk.so"
NAMES = (FLASH_ATTENTION, FLASH_MLA, DEEP_GEMM, TOP_K)

Timed = tuple[float, jax.Array]
"""Seconds per call, and the first call's output."""

_folder: Path | None = None


def use(folder: Path | None) -> None:
    """Names the folder, and makes the Python packages in it importable."""
    global _folder
    _folder = folder and folder.resolve()
    if _folder:
        sys.path.append(str(_folder))


def folder() -> Path | None:
    return _folder


def has(name: str) -> bool:
    return _folder is not None and (_folder / name).exists()


@functools.cache
def operators(name: str) -> Any:
    """Loads one of vLLM's libraries, and gives its namespace in `torch.ops`."""
    import torch

    assert _folder is not None
    torch.ops.load_library(_folder / name)
    return getattr(torch.ops, name.partition(".")[0])


def replay(calls: Sequence[Callable[[], Any]]) -> Timed:
    """Times calls that each return a PyTorch tensor, as one CUDA graph, on jaxkv's clock."""
    import torch

    calls[0]()  # One-time set-up cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [call() for call in calls]
    seconds = time_launches(graph.replay, torch.cuda.synchronize) / len(calls)
    return seconds, jnp.from_dlpack(outputs[0].contiguous()).copy().block_until_ready()
