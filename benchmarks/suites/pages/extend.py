"""A decode step's `pages.extend`: one more token for each row, with no block to copy.

The rows' lengths are staggered, so eight of them take a block in each call. The copy's launch
grows with a block's bytes even when it moves nothing, so large blocks branch around it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness.data import size
from benchmarks.harness.results import Result, Row, within
from benchmarks.harness.timing import time_launches
from jaxkv import pages

BLOCK = 32
"""Tokens. With 16, a fast call would be timed so often that the rows used up the pool."""

CALLS = 8
"""In one program."""

State = tuple[pages.Pages, jaxkv.Cache]


@partial(jax.jit, static_argnums=(0, 1))
def scattered(num_blocks: int, width: int, lengths: jax.Array) -> pages.Pages:
    """Rows of these lengths, in blocks from all over the pool."""
    entries = jnp.arange(len(lengths) * width).reshape(width, -1).T
    used = jnp.arange(width) * BLOCK < lengths[:, None]
    tables = jnp.where(used, entries * 7919 % num_blocks, -1)  # A prime, so no block repeats.
    holders = jnp.zeros(num_blocks, jnp.int32).at[tables].add(used.astype(jnp.int32))
    return pages.Pages(tables, lengths, holders, BLOCK)


def measure(num_layers: int, format: Any) -> Result:
    rows, num_blocks, width = size((256, 100_000, 512), tiny=(16, 100, 8))
    spec = jaxkv.CacheSpec(
        block_size=BLOCK, num_heads=1, head_dim=128, num_layers=num_layers, format=format
    )
    lengths = width * BLOCK // 8 + np.arange(rows, dtype=np.int32) % BLOCK
    start = scattered(num_blocks, width, jax.device_put(lengths, jax.devices()[0]))
    state = start, jaxkv.allocate(spec, num_blocks)
    counts, calls, launches = jnp.ones(rows, jnp.int32), size(CALLS, tiny=2), 0

    @partial(jax.jit, donate_argnums=0)
    def program(state: State, counts: jax.Array) -> State:
        for _ in range(calls):
            # The barrier keeps XLA from fusing one call's work with the next one's.
            state, counts = jax.lax.optimization_barrier((state, counts))
            state = pages.extend(*state, counts)[:2]
        return state

    def launch() -> None:
        nonlocal state, launches
        state, launches = program(state, counts), launches + 1

    seconds = time_launches(launch, lambda: jax.block_until_ready(state)) / calls

    # No row was refused, and each has blocks of its own.
    final, lengths = jax.device_get(state[0]), lengths + launches * calls
    held = np.sort(final.tables[final.tables >= 0])
    correct = (
        np.array_equal(final.lengths, lengths)
        and np.array_equal((final.tables >= 0).sum(1), -(-lengths // BLOCK))
        and np.array_equal(held, np.flatnonzero(final.holders == 1))
    )
    return Result(seconds, correct, rivals={"50 us": 50e-6}, targets=[within("50 us")])


def run() -> Iterator[Row]:
    work = "Extend, 256 rows, 100,000 blocks of"
    yield Row(f"{work} 16 KiB", partial(measure, 1, jnp.bfloat16))
    yield Row(f"{work} 256 KiB", partial(measure, 16, jnp.bfloat16))
    per_block = jaxkv.formats.Scaled(jnp.float8_e4m3fn, "block")
    yield Row(f"{work} 8 KiB, FP8 per block", partial(measure, 1, per_block))
