"""`select` over pages in random order, with 64 heads and k = 2,048, and `top_k` alone."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import indexer as baseline
from benchmarks.harness.ceilings import memory_seconds
from benchmarks.harness.data import id_sets, normal, rotation, size
from benchmarks.harness.results import CEILING, DEEP_GEMM, SGLANG, XLA, Result, Row, Target, as_fast
from benchmarks.harness.rivals import try_rival
from benchmarks.harness.timing import time_reads
from benchmarks.harness.workload import PAGE
from jaxkv import formats, sparse

HEADS, WIDTH = 64, baseline.WIDTH
TOLERANCE = 5e-3
"""Of the scores' spread. FP8 tensor cores add with fewer bits than float32."""


class Step(NamedTuple):
    """One call. Each sequence's last `tokens` entries are the query's."""

    lengths: tuple[int, ...]
    tokens: int = 1
    capacity: int = 0  # of a table's row, if it is more than the longest sequence needs
    format: Any = formats.INDEX_FP8
    dtype: Any = jnp.float8_e4m3fn  # of the query
    block_size: int = PAGE


class Call(NamedTuple):
    query: jax.Array
    weights: jax.Array
    cache: jaxkv.Cache
    tables: jax.Array
    counts: jax.Array

    def arrays(self) -> tuple[jax.Array, ...]:
        return self.query, self.weights, *self.cache.arrays, self.tables, self.counts


def top() -> int:
    return size(2048, tiny=16)


@partial(jax.jit, static_argnums=(0, 1))
def _pool(spec: jaxkv.CacheSpec, blocks: int, seed: int) -> jaxkv.Cache:
    slots = jnp.arange(blocks * spec.block_size)
    return jaxkv.store(jaxkv.allocate(spec, blocks), slots, normal((len(slots), WIDTH), seed=seed))


def calls(step: Step) -> list[Call]:
    """Calls with a query and a pool each."""
    lengths = size(np.array(step.lengths), tiny=np.minimum(step.lengths[:2], 2 * PAGE))
    tokens, capacity = size((step.tokens, step.capacity), tiny=(min(step.tokens, 3), 0))
    spec = jaxkv.CacheSpec.latent(block_size=step.block_size, format=step.format, width=WIDTH)
    used = np.arange(0, max(lengths.max(), capacity), step.block_size) < lengths[:, None]
    blocks = int(used.sum())
    counts = jnp.array(lengths[:, None] + np.arange(1 - tokens, 1), jnp.int32)
    result = []
    for seed in range(min(rotation(blocks * spec.bytes_per_block + counts.size * 2**14), 24)):
        tables = np.full(used.shape, -1, np.int32)
        [tables[used]] = id_sets(blocks, blocks, 1, seed=seed)
        query = normal((*counts.shape, HEADS, WIDTH), step.dtype, 3 * seed)
        weights = normal(query.shape[:-1], jnp.float32, 3 * seed + 1)
        cache = _pool(spec, blocks, 3 * seed + 2)
        result.append(Call(query, weights, cache, jnp.array(tables), counts))
    return result


def _is_best(positions: jax.Array, scores: jax.Array, count: Any, slack: Any) -> jax.Array:
    """Whether the positions, in any order, are those of the best among the first `count` scores."""
    chosen = jnp.zeros(len(scores) + 1, bool).at[positions].set(True)[:-1]
    visible = jnp.arange(len(scores)) < count
    worst = scores.min(where=chosen, initial=jnp.inf)
    best_left = scores.max(where=visible & ~chosen, initial=-jnp.inf)
    is_full = (chosen & visible).sum() == jnp.minimum(count, len(positions))
    return is_full & (chosen <= visible).all() & (worst >= best_left - slack)


@jax.jit
def _is_right(positions: jax.Array, call: Call) -> jax.Array:
    """For 8 tokens from the first to the last, by float32 scores."""
    block = call.cache.spec.block_size

    def check(token: jax.Array) -> jax.Array:
        at = jnp.divmod(token, call.counts.shape[1])
        slots = (call.tables[at[0], :, None] * block + jnp.arange(block)).ravel()
        keys = jaxkv.load(call.cache, slots, dtype=jnp.float32)[:, 0]
        products = jnp.matmul(keys, call.query[at].astype(jnp.float32).T, precision="highest")
        scores = (jax.nn.relu(products) * call.weights[at]).sum(1)
        slack = TOLERANCE * scores.std(where=slots >= 0)
        return _is_best(positions[at], scores, call.counts[at], slack)

    return jax.lax.map(check, jnp.arange(8) * (call.counts.size - 1) // 7).all()


def _rival(name: str, timed: Callable[[], tuple[float, Any]], is_right: Callable) -> float | None:
    """Its time. If it fails or is wrong, the row keeps jaxkv's time and goes without."""

    def checked() -> float:
        seconds, output = timed()
        if not is_right(output):
            raise RuntimeError(f"{name}'s result is wrong")
        return seconds

    return try_rival(checked)


def measure(step: Step, rivals: tuple[str, ...], *targets: Target) -> Result:
    inputs, k = calls(step), top()
    seconds, outputs = time_reads(partial(sparse.select, k=k), inputs)
    correct = all(_is_right(*pair) for pair in zip(outputs, inputs))
    times: dict[str, float | None] = dict.fromkeys(rivals)
    arrays = [call.arrays() for call in inputs]
    if XLA in rivals:
        plain = partial(time_reads, partial(baseline.plain_select, k=k), arrays[:4])
        times[XLA] = _rival(XLA, plain, lambda x: _is_right(x[0], inputs[0]))
    if DEEP_GEMM in rivals and baseline.available():
        theirs = partial(baseline.deep_gemm_select, arrays, k)
        times[DEEP_GEMM] = _rival(DEEP_GEMM, theirs, lambda x: _is_right(x, inputs[0]))
    if step.tokens > 8:  # Arithmetic sets the time.
        return Result(seconds, correct, rivals=times, targets=targets)
    nbytes = inputs[0].cache.arrays[0].nbytes
    return Result(seconds, correct, nbytes, {CEILING: memory_seconds(nbytes), **times}, targets)


def measure_top_k(rows: int, width: int) -> Result:
    shape, k = size((rows, width), tiny=(2, 64)), top()
    factors = 1 + normal(shape, jnp.float32, 99) / 64  # `normal` alone has only 3,000 values.
    inputs = [(normal(shape, jnp.float32, seed) * factors,) for seed in range(size(16, tiny=2))]

    @jax.jit
    def is_right(positions: jax.Array, scores: jax.Array) -> jax.Array:
        return jax.vmap(_is_best, (0, 0, None, None))(positions, scores, shape[1], 0).all()

    seconds, outputs = time_reads(lambda x: sparse.top_k(x, k), inputs)
    correct = all(is_right(positions, *scores) for positions, scores in zip(outputs, inputs))
    times = {XLA: time_reads(lambda x: jax.lax.top_k(x, k)[1], inputs[:4])[0], SGLANG: None}
    if baseline.available():
        theirs = partial(baseline.sglang_top_k, jax.block_until_ready([x for (x,) in inputs]), k)
        times[SGLANG] = _rival(SGLANG, theirs, lambda x: is_right(x, *inputs[0]))
    return Result(seconds, correct, rivals=times)


def run() -> Iterator[Row]:
    def row(work: str, step: Step, rivals: tuple[str, ...] = (), *targets: Target) -> Row:
        return Row(f"Select, {work}", partial(measure, step, rivals, *targets))

    usual, rival = Step((65536,) * 16), (DEEP_GEMM,)
    yield row("16 sequences of 65,536", usual, (XLA, DEEP_GEMM), as_fast(DEEP_GEMM, 1.1))
    yield row("1 sequence of 131,072", Step((131072,)), rival)
    yield row("64 sequences of 16,384", Step((16384,) * 64), rival)
    uneven = np.random.default_rng(0).lognormal(8.5, 1.2, 64).astype(int).clip(1, 131072)
    step = Step(tuple(uneven.tolist()), capacity=131072)
    yield row("64 uneven sequences in tables of 131,072", step, rival)
    yield row("16 of 65,536, 2 tokens each", usual._replace(tokens=2), rival)
    yield row("16 of 65,536, 4 tokens each", usual._replace(tokens=4))
    yield row("16 of 65,536, pages of 16", usual._replace(block_size=16))
    for format in (formats.INDEX_FP8, formats.INDEX_MXFP8, formats.INDEX_FP4, np.dtype("bfloat16")):
        step = usual._replace(format=format, dtype=jnp.bfloat16)
        yield row(f"16 of 65,536, bfloat16 query, {format} keys", step)
    chunk = Step((32768,), tokens=4096)
    yield row("one prompt of 8,192", Step((8192,), tokens=8192), rival)
    yield row("a chunk of 4,096 on 28,672 cached", chunk, rival)
    yield row("that chunk, bfloat16 query", chunk._replace(dtype=jnp.bfloat16))
    for rows, width in ((1, 131072), (16, 65536), (1024, 32768)):
        yield Row(f"Top-k of {rows:,} x {width:,}", partial(measure_top_k, rows, width))
