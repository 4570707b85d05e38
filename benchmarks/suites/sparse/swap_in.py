"""Sparse swap-in: 2,048 selected of a 4,096-entry hot buffer, with rows of 1,152 bytes.

The selected positions are one run of the context, which suits SGLang's hash table best, or are
scattered over 65,536, or lie evenly apart. Their host slots are always random.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import sglang
from benchmarks.harness.ceilings import link_seconds
from benchmarks.harness.data import size, worst_error
from benchmarks.harness.results import CEILING, LEVEL, SGLANG, Result, Row, Target, as_fast, within
from benchmarks.harness.timing import time_updates
from benchmarks.suites.moves.pools import random_pool
from jaxkv import sparse

SPEC = jaxkv.CacheSpec.latent(block_size=1, format=jnp.bfloat16, width=576)
RANDOM = "scattered positions"
STEPS = 24
"""Enough that a miss is evicted before its next turn."""

State = tuple[jaxkv.Cache, sparse.HotBuffer]


def selections(requests: int, selected: int, misses: int, limit: int | None) -> list[np.ndarray]:
    """For each step, the same hits and that step's misses, in random order."""
    random, hits = np.random.default_rng(0), selected - misses
    count = hits + STEPS * misses
    chosen = np.stack(
        [random.choice(limit or count, count, replace=False) for _ in range(requests)]
    )
    turns = np.split(chosen[:, hits:], STEPS, axis=1)
    steps = [random.permuted(np.hstack([chosen[:, :hits], turn]), axis=1) for turn in turns]
    return [step.astype(np.int32) for step in steps]


@functools.cache
def host_pool() -> tuple[jaxkv.Cache, jax.Array]:
    """A pool of about 256 MiB in pinned memory, and its tokens on the device."""
    pool = random_pool(SPEC, size(230_000, tiny=64))
    pinned = pool.arrays[0].sharding.with_memory_kind("pinned_host")
    return jax.device_put(pool, pinned), pool.arrays[0]


@jax.jit
def arrived(
    state: State, tokens: jax.Array, selected: jax.Array, lengths: jax.Array, table: jax.Array
) -> jax.Array:
    """Whether the cache holds the selected tokens where a lookup finds them."""
    cache, hot = state
    slots = sparse.resolve(hot, selected, lengths, table).slots
    sources = jnp.take_along_axis(table, selected, 1)
    return worst_error(cache.arrays[0][slots.ravel()], tokens[sources.ravel()]) == 0


def measure(
    requests: int, misses: int, scattered: bool, *targets: Target, stride: int = 1
) -> Result:
    entries, selected, length = size((4096, 2048, 65536), tiny=(16, 8, 1024))
    misses = size(misses, tiny=min(misses, 2))
    host, tokens = host_pool()
    steps = selections(requests, selected, misses, length - 1 if scattered else None)
    steps = [stride * step for step in steps]
    table = np.random.default_rng(1).integers(len(tokens), size=(requests, length), dtype=np.int32)
    rows, lengths = np.arange(requests, dtype=np.int32), np.full(requests, length, np.int32)

    def step(state: State, host: jaxkv.Cache, rows: jax.Array, *inputs: jax.Array) -> State:
        cache, hot, _ = sparse.swap_in(host, *state, *inputs, requests=rows)
        return cache, hot

    hot = sparse.hot_buffer(np.arange(requests * (entries + 1)).reshape(requests, -1))
    cache = jaxkv.allocate(SPEC, hot.slots.size)
    state = cache, sparse.reset(hot, rows, lengths)
    inputs = [(host, rows, columns, lengths, table) for columns in steps]
    calls = STEPS * (1 if requests * misses > 100 else 3)
    seconds, state = time_updates(step, state, inputs, calls=calls)

    correct = bool(arrived(state, tokens, steps[-1], lengths, table))
    resident = np.asarray(state[1].tokens)
    correct &= all(np.isin(a, b, invert=True).sum() == misses for a, b in zip(steps[0], resident))
    nbytes = requests * misses * SPEC.bytes_per_block
    rivals = {SGLANG: sglang.swap_in_seconds(steps, table, misses)}
    rivals |= {CEILING: link_seconds(nbytes, to_host=False)} if misses else {"8 us": 8e-6}
    return Result(seconds, correct, nbytes, rivals, targets)


def measure_stride(stride: int) -> Result:
    """Evenly spaced positions can crowd into few buckets of a hash table."""
    result, random = measure(8, 0, False, stride=stride), measure(8, 0, True)
    rivals = {SGLANG: result.rivals[SGLANG], RANDOM: random.seconds}
    return dataclasses.replace(result, rivals=rivals, targets=[within(RANDOM, 1.3)])


def run() -> Iterator[Row]:
    speeds = {1: 2, 8: 1.4, 64: LEVEL}

    def row(requests: int, misses: int, scattered: bool = False) -> Row:
        target = as_fast(SGLANG, speeds[requests]) if misses else within("8 us")
        work = f"Swap-in, {requests} request{'s' * (requests > 1)}, {misses or 'no'} misses"
        work += ", scattered positions" * scattered
        return Row(work, functools.partial(measure, requests, misses, scattered, target))

    yield from (row(requests, misses) for misses in (0, 100) for requests in speeds)
    yield row(64, 0, scattered=True)
    yield row(8, 100, scattered=True)
    for stride in (5, 13, 16):
        work = f"Swap-in, 8 requests, no misses, positions {stride} apart"
        yield Row(work, functools.partial(measure_stride, stride))
