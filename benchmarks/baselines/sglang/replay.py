"""Replays SGLang's kernels in PyTorch CUDA graphs, on jaxkv's clock, and checks their results."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm_ffi

from benchmarks.baselines.sglang.build import KERNELS
from benchmarks.harness.timing import time_launches

_ROW = 8 * 128  # bfloat16 values in a token's K or V
_PAGE = 64
_PACKED = {"DSV4_584": (512, 576), "DSV4_528": (512, 512), "INDEX_FP8": (128, 128)}  # values, bytes
_ENTRIES, _LATENT = 4096, 576
_HOST_BYTES = 256 << 20


class Kernels:
    """The libraries in one folder. The package's functions describe the measurements."""

    def __init__(self, directory: Path) -> None:
        self._kernels: dict[str, Callable[..., None]] = {}
        for header, names in KERNELS.items():
            module = tvm_ffi.load_module(str(directory / f"{Path(header).stem}.so"))
            self._kernels |= {name: module[name] for name in names}

    def store(self, slot_sets: Sequence[np.ndarray], pool_slots: int, calls: int) -> float:
        k_pool, v_pool = _random(2, pool_slots, _ROW)
        sets = [(*_random(2, len(slots), _ROW), _upload(slots)) for slots in slot_sets]
        arguments = [(k, v, k_pool, v_pool, slots, pool_slots, -1) for k, v, slots in sets]
        seconds = _replay(self._kernels["store"], arguments, calls)
        for k, v, slots in sets:
            _require(k_pool[slots].equal(k) and v_pool[slots].equal(v), "store")
        return seconds

    def rotate_and_store(
        self, slot_sets: Sequence[np.ndarray], pool_slots: int, calls: int
    ) -> float:
        k_pool, v_pool = _random(2, pool_slots, _ROW)
        weight = torch.ones(128, dtype=torch.bfloat16, device="cuda")
        # Heads of Q, K and V; their size; eps; RoPE's base, on halves; no YaRN; rotated values.
        model = (32, 8, 8, 128, 1e-6, 1e6, 1, 1.0, 0.0, 0.0, 1.0, 128)

        def both(qkv: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor) -> None:
            self._kernels["norm_and_rotate"](qkv, weight, weight, positions, *model)
            _, k, v = qkv.split((4 * _ROW, _ROW, _ROW), 1)
            self._kernels["store"](k, v, k_pool, v_pool, slots, pool_slots, -1)

        arguments = [(_random(len(x), 6 * _ROW), _upload(x % 4096), _upload(x)) for x in slot_sets]
        seconds = _replay(both, arguments, calls)
        for qkv, _, slots in arguments:
            stored = torch.cat([k_pool[slots], v_pool[slots]], 1)
            squares = qkv[:, : 5 * _ROW].unflatten(1, (-1, 128)).square().mean(-1)
            normed = bool((squares - 1).abs().max() < 0.05)
            _require(normed and stored.equal(qkv[:, 4 * _ROW :]), "norm, rotation and store")
        return seconds

    def packed_store(
        self, name: str, slot_sets: Sequence[np.ndarray], pool_shape: tuple[int, ...], calls: int
    ) -> float | None:
        if name not in _PACKED:
            return None
        width, row_bytes = _PACKED[name]
        pool = torch.zeros(pool_shape, dtype=torch.uint8, device="cuda")
        arguments = [(_random(len(slots), width), pool, _upload(slots)) for slots in slot_sets]
        seconds = _replay(self._kernels[f"store_{name}"], arguments, calls)
        rows = pool[:, : _PAGE * row_bytes].unflatten(1, (_PAGE, row_bytes))
        written = rows.amax(-1).flatten().nonzero().flatten().cpu().numpy()
        _require(np.array_equal(written, np.sort(np.concatenate(slot_sets))), f"{name} store")
        return seconds

    def transfer(
        self, slot_pairs: Sequence[tuple[np.ndarray, np.ndarray]], pool_slots: int, to_host: bool
    ) -> float:
        pairs = [(_upload(src), _upload(dst)) for src, dst in slot_pairs]
        times = []
        for kernel in ("transfer", "transfer_tma"):
            host = _host_values()[: 2 * pool_slots * _ROW].view(2, pool_slots, _ROW)
            device = _random(2, pool_slots, _ROW)
            source, target = (device, host) if to_host else (host, device)
            arguments = [(*target, dst, *source, src) for src, dst in pairs]
            times.append(_replay(self._kernels[kernel], arguments, len(pairs)))
            source, target = source.cuda(), target.cuda()
            _require(all(target[:, dst].equal(source[:, src]) for src, dst in pairs), kernel)
        return min(times)

    def swap_in(self, steps: Sequence[np.ndarray], table: np.ndarray, misses: int) -> float:
        requests, length = table.shape
        selections, host_slots = [_upload(step) for step in steps], _upload(table.astype(np.int64))
        host = _host_values()[: _HOST_BYTES // 2 // _LATENT * _LATENT].view(-1, _LATENT)
        int32: dict[str, Any] = {"dtype": torch.int32, "device": "cuda"}
        cache = _random(requests * (_ENTRIES + 1), _LATENT)
        entry_slots = torch.arange(len(cache), **int32).view(requests, -1)
        tokens = torch.full_like(entry_slots, -1)
        lru = torch.arange(_ENTRIES, **int32).short().repeat(requests, 1)
        slots = torch.zeros_like(selections[0])
        unused = torch.zeros((), **int32)
        buffers = (tokens, host_slots, entry_slots, unused, unused, host, unused, cache, unused)
        batch = (torch.arange(requests, **int32), torch.full((requests,), length, **int32))
        rest = (lru, torch.full((1,), requests, **int32), 1, 2 * _LATENT, unused, unused, unused)
        arguments = [(selected, *buffers, slots, *batch, *rest) for selected in selections]
        seconds = _replay(self._kernels["swap_in"], arguments, len(arguments))

        before = tokens.clone()
        self._kernels["swap_in"](*arguments[0])
        _require(int((tokens != before).sum()) == requests * misses, "swap-in's count of misses")
        expected = host.cuda()[host_slots.gather(1, selections[0].long())]
        _require(cache[slots].equal(expected), "swap-in")
        return seconds


def _replay(kernel: Callable[..., None], arguments: Sequence[tuple[Any, ...]], calls: int) -> float:
    kernel(*arguments[0])  # One-time set-up cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with tvm_ffi.use_torch_stream(torch.cuda.graph(graph, capture_error_mode="thread_local")):
        for call in itertools.islice(itertools.cycle(arguments), calls):
            kernel(*call)
    return time_launches(graph.replay, torch.cuda.synchronize) / calls


@functools.cache
def _host_values() -> torch.Tensor:
    """One pinned pool of random bfloat16 for all measurements, as pinning is slow."""
    pool = torch.empty(_HOST_BYTES // 2, dtype=torch.bfloat16, pin_memory=True)
    return pool.copy_(_random(len(pool)))


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _upload(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).cuda()


def _require(correct: bool, work: str) -> None:
    if not correct:
        raise RuntimeError(f"SGLang's {work} is wrong")
