"""Moves whose 256 pairs are all or mostly padding, as a step of fixed shape makes them."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

import jaxkv
from benchmarks.harness.data import id_sets, size
from benchmarks.harness.results import Result, Row, within
from benchmarks.harness.timing import time_updates
from benchmarks.harness.workload import kv_spec
from benchmarks.suites.moves.pools import random_pool

UNPADDED, LIMIT = "unpadded", "150 us"
_BLOCKS = 16

Pools = tuple[jaxkv.Cache, jaxkv.Cache]
Move = Callable[[Pools, jax.Array, jax.Array], Pools]


def both_ways(pools: Pools, src: jax.Array, dst: jax.Array) -> Pools:
    cache, host = pools
    cache, host, _ = jaxkv.with_transfers(
        lambda cache: (cache, ()), cache, host, offload=(src, dst), restore=(src, dst)
    )
    return cache, host


MOVES: dict[str, Move] = {
    "Offload and restore around an empty step": both_ways,
    "Transfer to the host": lambda p, *ids: (p[0], jaxkv.transfer_blocks(*p, *ids)),
    "Copy blocks": lambda p, *ids: (jaxkv.copy_blocks(p[0], *ids), p[1]),
    "Zero blocks": lambda p, _, dst: (jaxkv.zero_blocks(p[0], dst), p[1]),
}


def _pools() -> Pools:
    spec = kv_spec(num_layers=size(32, tiny=2))
    device, host = random_pool(spec, _BLOCKS), random_pool(spec, _BLOCKS, seed=1)
    return device, jax.device_put(host, host.arrays[0].sharding.with_memory_kind("pinned_host"))


def measure(move: Move, valid: int) -> Result:
    ids = id_sets(_BLOCKS, valid, 2)
    padded = tuple(np.pad(x, (0, size(256, tiny=8) - valid), constant_values=-1) for x in ids)
    seconds, pools = time_updates(move, _pools(), [padded], calls=8)
    if valid:
        name, target = UNPADDED, within(UNPADDED, 1.3)
        yardstick, expected = time_updates(move, _pools(), [tuple(ids)], calls=8)
    else:
        name, target, yardstick, expected = LIMIT, within(LIMIT), 150e-6, _pools()
    correct = jax.tree.all(jax.tree.map(np.array_equal, pools, expected))
    return Result(seconds, correct, rivals={name: yardstick}, targets=[target])


def run() -> Iterator[Row]:
    for work, move in MOVES.items():
        for valid in (0, 4):
            yield Row(f"{work}, {valid} of 256 valid", partial(measure, move, valid))
