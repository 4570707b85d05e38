"""`with_transfers`: a 128 MiB transfer beside a memory-bound step of about the same length."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkv
from benchmarks.harness.data import block_slots, normal, size
from benchmarks.harness.results import Result, Row, within
from benchmarks.harness.timing import time_reads, time_updates
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS
from benchmarks.suites.moves.pools import all_equal, same_tokens, slot_pairs, tokens_at
from benchmarks.suites.moves.transfers import Transfer, time_transfer

STEP_ALONE = "step alone"
Pools = tuple[jaxkv.Cache, jaxkv.Cache]


def layers(weights: jax.Array, x: jax.Array, *, passes: int) -> jax.Array:
    """Reads the weights `passes` times, each pass waiting for the last."""
    for _ in range(passes):
        x = jnp.tanh((weights * x).sum(axis=1) * len(x) ** -0.5)
    return x


def step(
    cache: jaxkv.Cache, weights: jax.Array, x: jax.Array, slots: jax.Array, *, passes: int
) -> tuple[jaxkv.Cache, jax.Array]:
    """Runs the layers, then stores one block."""
    x = layers(weights, x, passes=passes)
    tokens = jnp.resize(x, (BLOCK, HEADS, HEAD_DIM))
    return jaxkv.store(cache, slots, tokens, -tokens), x


def measure(offload: bool) -> Result:
    transfer = Transfer(to_host=offload)
    (src, dst), (spare_src, spare_dst) = transfer.ids
    slots = block_slots((spare_src if offload else spare_dst)[:1], BLOCK)
    width = size(BLOCK * HEADS * HEAD_DIM, tiny=8)
    weights = normal((width, width), jnp.float32)  # 1 GiB
    inputs = [(src, dst, weights, normal((width,), jnp.float32), slots)]
    two_passes, _ = time_reads(lambda *xs: layers(*xs, passes=2), [inputs[0][2:4]])
    passes = size(round(2 * time_transfer(transfer)[0] / two_passes), tiny=1)
    timed_step = partial(step, passes=max(passes, 1))

    def overlapped(pools: Pools, src: jax.Array, dst: jax.Array, *args: jax.Array) -> Pools:
        moves = {"offload" if offload else "restore": (src, dst)}
        cache, host, _ = jaxkv.with_transfers(timed_step, pools[0], pools[1], *args, **moves)
        return cache, host

    def alone(pools: Pools, _src: jax.Array, _dst: jax.Array, *args: jax.Array) -> Pools:
        return timed_step(pools[0], *args)[0], pools[1]

    def in_sequence(pools: Pools, src: jax.Array, dst: jax.Array, *args: jax.Array) -> Pools:
        cache, host = pools
        if offload:
            host = jaxkv.transfer_blocks(cache, host, src, dst)
        cache, _ = timed_step(cache, *args)
        return (cache if offload else jaxkv.transfer_blocks(host, cache, src, dst)), host

    seconds, pools = time_updates(overlapped, transfer.pools(), inputs, calls=2)
    source, target = pools if offload else pools[::-1]
    moved = same_tokens(source, target, slot_pairs([(src, dst)]))
    stored = tokens_at(pools[0], slots)
    rivals = {}
    for name, program in ((STEP_ALONE, alone), ("in sequence", in_sequence)):
        rivals[name], pools = time_updates(program, pools, inputs, calls=2)
    correct = moved and all_equal(stored, tokens_at(pools[0], slots))
    return Result(seconds, correct, rivals=rivals, targets=[within(STEP_ALONE, 1.3)])


def run() -> Iterator[Row]:
    yield Row("Step with an offload", partial(measure, offload=True))
    yield Row("Step with a restore", partial(measure, offload=False))
