"""Moves within device memory: 256 blocks in 32 layers, 512 MiB."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import plain_jax_moves
from benchmarks.harness.ceilings import memory_seconds
from benchmarks.harness.data import block_slots, id_sets, size
from benchmarks.harness.results import CEILING, XLA, Result, Row, Target, as_fast
from benchmarks.harness.timing import time_reads, time_updates
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, kv_spec
from benchmarks.suites.moves.pools import (
    all_equal,
    id_pairs,
    random_pool,
    same_tokens,
    slot_pairs,
    tokens_at,
)

_RANKS = 4


def pool(factor: int = 4) -> jaxkv.Cache:
    """Random tokens, in `factor` times as many blocks as a call moves."""
    return random_pool(_spec(), factor * _count())


def _spec() -> jaxkv.CacheSpec:
    return kv_spec(num_layers=size(32, tiny=2))


def _count() -> int:
    return size(256, tiny=2)


def _result(
    seconds: float, correct: bool, blocks: int, xla: float | None, *targets: Target
) -> Result:
    """For work that reads plus writes that many blocks."""
    nbytes = blocks * _spec().bytes_per_block
    return Result(seconds, correct, nbytes, {CEILING: memory_seconds(nbytes), XLA: xla}, targets)


def time_copy(
    copy: Callable[..., jaxkv.Cache], cache: jaxkv.Cache, unit: int = BLOCK
) -> tuple[float, bool]:
    """Seconds per `copy(cache, src, dst)` of ids that stand for `unit` tokens, and its check."""
    ids = id_sets(cache.num_blocks * BLOCK // unit, _count() * BLOCK // unit, 4)
    pairs = [(ids[0], ids[1]), (ids[2], ids[3])]
    seconds, cache = time_updates(copy, cache, pairs, calls=6)
    return seconds, same_tokens(cache, cache, slot_pairs(pairs) if unit == BLOCK else pairs)


def measure_copy(unit: int, disjoint: bool, *targets: Target) -> Result:
    copy = partial(jaxkv.copy_blocks if unit == BLOCK else jaxkv.copy_tokens, disjoint=disjoint)
    seconds, correct = time_copy(copy, pool(), unit)
    xla, xla_correct = time_copy(partial(plain_jax_moves.copy, unit=unit), pool(), unit)
    return _result(seconds, correct and xla_correct, 2 * _count(), xla, *targets)


def measure_rotation() -> Result:
    [src] = id_sets(4 * _count(), _count(), 1)
    pairs = [(src, np.roll(src, 1))]
    xla, _ = time_updates(partial(plain_jax_moves.copy, unit=BLOCK), pool(), pairs, calls=6)
    seconds, _ = time_updates(jaxkv.copy_blocks, pool(), pairs, calls=6)
    rotated = jax.jit(jaxkv.copy_blocks, donate_argnums=0)(pool(), *pairs[0])
    return _result(seconds, same_tokens(pool(), rotated, slot_pairs(pairs)), 2 * _count(), xla)


def measure_zero() -> Result:
    *zeroed, kept = id_sets(4 * _count(), _count(), 3)
    inputs = [(blocks,) for blocks in zeroed]
    seconds, cache = time_updates(jaxkv.zero_blocks, pool(), inputs)
    used = [
        any(map(jnp.any, tokens_at(cache, block_slots(blocks, BLOCK))))
        for blocks in (*zeroed, kept)
    ]
    xla, _ = time_updates(plain_jax_moves.zero_blocks, cache, inputs)
    return _result(seconds, used == [False, False, True], _count(), xla)


def measure_layout_change(layout: str) -> Result:
    source, pairs = pool(), id_pairs(4 * _count(), _count())
    target = jaxkv.allocate_like(source, source.num_blocks, layout=getattr(jaxkv.layouts, layout))
    seconds, target = time_updates(
        lambda target, source, *ids: jaxkv.transfer_blocks(source, target, *ids),
        target,
        [(source, *pair) for pair in pairs],
    )
    return _result(seconds, same_tokens(source, target, slot_pairs(pairs)), 2 * _count(), None)


def measure_convert() -> Result:
    source = pool(1)
    seconds, [target] = time_reads(partial(jaxkv.convert, layout=jaxkv.layouts.HND), [(source,)])
    xla, [expected] = time_reads(lambda c: tuple(x.swapaxes(2, 3) for x in c.arrays), [(source,)])
    return _result(
        seconds, all_equal(target.arrays, expected), 2 * _count(), xla, as_fast(XLA, 1.2)
    )


def measure_heads(scatter: bool, *targets: Target) -> Result:
    """Between a cache of 8 heads and 4 ranks of 2."""
    whole, pairs = pool(), id_pairs(4 * _count(), _count())
    layers, heads = whole.spec.num_layers, HEADS // _RANKS
    spec = jaxkv.CacheSpec(block_size=BLOCK, num_heads=heads, head_dim=HEAD_DIM, num_layers=layers)
    ranks = [random_pool(spec, whole.num_blocks, seed=1 + rank) for rank in range(_RANKS)]
    move: Callable[..., Any] = jaxkv.scatter_heads if scatter else jaxkv.gather_heads
    source, target = (whole, ranks) if scatter else (ranks, whole)
    inputs = [(source, *pair) for pair in pairs]
    seconds, target = time_updates(lambda t, s, *ids: move(s, t, *ids), target, inputs)

    def joined(caches: Any, slots: np.ndarray) -> tuple[jax.Array, ...]:
        parts = [tokens_at(c, slots) for c in (caches if isinstance(caches, list) else [caches])]
        return tuple(jnp.concatenate(side, axis=-2) for side in zip(*parts, strict=True))

    correct = all(all_equal(joined(target, d), joined(source, s)) for s, d in slot_pairs(pairs))

    xla_move: Callable[..., Any] = (
        plain_jax_moves.scatter_heads if scatter else plain_jax_moves.gather_heads
    )
    xla, _ = time_updates(xla_move, target, inputs)
    return _result(seconds, correct, 2 * _count(), xla, *targets)


def run() -> Iterator[Row]:
    yield Row("Copy blocks, disjoint", partial(measure_copy, BLOCK, True, as_fast(CEILING, 0.95)))
    yield Row("Copy blocks", partial(measure_copy, BLOCK, False, as_fast(CEILING, 0.8)))
    yield Row("Copy blocks, each onto another's source", measure_rotation)
    yield Row("Copy tokens, disjoint", partial(measure_copy, 1, True))
    yield Row("Zero blocks", measure_zero)
    yield Row("Transfer blocks on the device, NHD to HND", partial(measure_layout_change, "HND"))
    yield Row("Convert NHD to HND", measure_convert)
    yield Row("Scatter heads to 4 ranks", partial(measure_heads, True, as_fast(CEILING, 0.85)))
    yield Row("Gather heads from 4 ranks", partial(measure_heads, False))
