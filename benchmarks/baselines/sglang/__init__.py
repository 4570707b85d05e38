"""SGLang's kernels as rivals. Each function gives seconds per call, or None without `use`.

`python -m benchmarks.baselines.sglang.build` compiles them from SGLang's wheel. Timing them
needs PyTorch and apache-tvm-ffi, which are imported only then.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from benchmarks.baselines.sglang.replay import Kernels

_directory: Path | None = None


def use(directory: Path | None) -> None:
    """Names the folder of built kernels."""
    global _directory
    _directory = directory


def store_seconds(slot_sets: Sequence[np.ndarray], pool_slots: int, calls: int) -> float | None:
    """K and V of 8 heads of 128 bfloat16, into flat token pools."""
    return _kernels(_directory).store(slot_sets, pool_slots, calls) if _directory else None


def rotate_and_store_seconds(
    slot_sets: Sequence[np.ndarray], pool_slots: int, calls: int
) -> float | None:
    """`fused_qk_norm_rope` of 32 query heads beside those, in place, and then the same store."""
    if not _directory:
        return None
    return _kernels(_directory).rotate_and_store(slot_sets, pool_slots, calls)


def packed_store_seconds(
    name: str, slot_sets: Sequence[np.ndarray], pool_shape: tuple[int, ...], calls: int
) -> float | None:
    """A store to 64-token pages of the named format; None too where SGLang has no such kernel."""
    if not _directory:
        return None
    return _kernels(_directory).packed_store(name, slot_sets, pool_shape, calls)


def transfer_seconds(
    slot_pairs: Sequence[tuple[np.ndarray, np.ndarray]], pool_slots: int, *, to_host: bool
) -> float | None:
    """The faster of HiCache's two kernels on 2 KiB K and V rows, for (source, target) slots."""
    return _kernels(_directory).transfer(slot_pairs, pool_slots, to_host) if _directory else None


def swap_in_seconds(
    steps: Sequence[np.ndarray], host_slots: np.ndarray, misses: int
) -> float | None:
    """HiSparse with 4,096 entries of 1,152 bytes. Each step selects 2,048 for each request."""
    return _kernels(_directory).swap_in(steps, host_slots, misses) if _directory else None


@functools.cache
def _kernels(directory: Path) -> "Kernels":
    from benchmarks.baselines.sglang.replay import Kernels

    return Kernels(directory)
