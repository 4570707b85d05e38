"""Transfers of 128 MiB between the device and pinned host memory."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

import jaxkv
from benchmarks.baselines import sglang
from benchmarks.harness.ceilings import link_seconds
from benchmarks.harness.data import size
from benchmarks.harness.results import CEILING, LEVEL, SGLANG, Result, Row, Target, as_fast
from benchmarks.harness.timing import time_blocking, time_updates
from benchmarks.harness.workload import BLOCK, kv_spec
from benchmarks.suites.moves.pools import Pairs, id_pairs, random_pool, same_tokens, slot_pairs

PAGEABLE = "JAX through pageable NumPy"


@dataclass(frozen=True)
class Transfer:
    """Two calls take turns, and between them move the whole of a 256 MiB pool in random order.

    Attributes:
        tokens: Single tokens (2 KiB of K, 2 KiB of V) in place of blocks (32 KiB of each).
    """

    to_host: bool
    tokens: bool = False
    device_layout: str = "NHD"
    host_layout: str = "NHD"
    layers: int | None = None

    @property
    def num_blocks(self) -> int:
        return size(4096 // (self.layers or 1), tiny=4)

    @property
    def nbytes(self) -> int:
        return self.num_blocks // 2 * kv_spec(num_layers=self.layers).bytes_per_block

    @property
    def ids(self) -> Pairs:
        limit = self.num_blocks * (BLOCK if self.tokens else 1)
        return id_pairs(limit, limit // 2)

    @property
    def slots(self) -> Pairs:
        return self.ids if self.tokens else slot_pairs(self.ids)

    def pools(self) -> tuple[jaxkv.Cache, jaxkv.Cache]:
        """A device pool and a host pool, with different random tokens."""
        device = random_pool(kv_spec(self.device_layout, num_layers=self.layers), self.num_blocks)
        host = random_pool(kv_spec(self.host_layout, num_layers=self.layers), self.num_blocks, 1)
        return device, jax.device_put(host, host.arrays[0].sharding.with_memory_kind("pinned_host"))


def time_transfer(transfer: Transfer) -> tuple[float, bool]:
    """Seconds per call, and whether every token arrived."""
    move = jaxkv.transfer_tokens if transfer.tokens else jaxkv.transfer_blocks
    device, host = transfer.pools()
    source, target = (device, host) if transfer.to_host else (host, device)
    inputs = [(source, *pair) for pair in transfer.ids]
    seconds, target = time_updates(lambda t, s, *ids: move(s, t, *ids), target, inputs)
    return seconds, same_tokens(source, target, transfer.slots)


def time_pageable_transfer(transfer: Transfer) -> float:
    """With the host pool in NumPy, as JAX's indexing does not reach pinned host arrays."""
    src, dst = transfer.ids[0]
    arrays = random_pool(kv_spec(), transfer.num_blocks).arrays
    device = [array.reshape(2 * len(src), -1) for array in arrays]
    host = [np.array(array).view(np.uint16) for array in device]
    gather = jax.jit(lambda pool: pool[src])
    scatter = jax.jit(lambda pool, x: pool.at[dst].set(x, unique_indices=True), donate_argnums=0)

    def offload() -> None:
        for pool, rows in zip(host, jax.device_get([gather(x) for x in device]), strict=True):
            pool[dst] = rows.view(np.uint16)

    def restore() -> None:
        for side, pool in enumerate(host):
            device[side] = scatter(device[side], pool[src].view(arrays[0].dtype))
        jax.block_until_ready(device)

    return time_blocking(offload if transfer.to_host else restore)


def measure(transfer: Transfer, *targets: Target) -> Result:
    seconds, correct = time_transfer(transfer)
    rivals = {CEILING: link_seconds(transfer.nbytes, to_host=transfer.to_host)}
    if transfer.device_layout == transfer.host_layout:
        rivals[PAGEABLE] = time_pageable_transfer(transfer)
        rivals[SGLANG] = sglang.transfer_seconds(
            transfer.slots, transfer.num_blocks * BLOCK, to_host=transfer.to_host
        )
    return Result(seconds, correct, transfer.nbytes, rivals, targets)


def run() -> Iterator[Row]:
    def row(work: str, transfer: Transfer, *targets: Target) -> Row:
        return Row(work, functools.partial(measure, transfer, *targets))

    for to_host, way in ((True, "to the host"), (False, "from the host")):
        level = as_fast(SGLANG, LEVEL)
        yield row(f"Blocks {way}", Transfer(to_host), as_fast(CEILING, 0.93), level)
        peer = as_fast(SGLANG, 1.1) if to_host else level
        yield row(f"Scattered tokens {way}", Transfer(to_host, tokens=True), peer)
        for device, host, layers in (
            ("NHD", "PAGE_MAJOR", 32),
            ("NHD", "HND", None),
            ("HND", "NHD", None),
            ("X_PACKED", "NHD", None),
        ):
            transfer = Transfer(to_host, device_layout=device, host_layout=host, layers=layers)
            change = f"{device} to {host}" if to_host else f"{host} to {device}"
            yield row(f"Blocks {way}, {change}", transfer, as_fast(CEILING, 0.9))
