"""Decode attention with Llama-3-8B's heads, over blocks in random order."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import plain_attention as plain
from benchmarks.harness.ceilings import memory_seconds
from benchmarks.harness.data import id_sets, normal, on_gpu, rotation, size, worst_error
from benchmarks.harness.results import CEILING, CUDNN, LEVEL, XLA, Result, Row, Target, as_fast
from benchmarks.harness.timing import time_reads
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, Workload, kv_spec

QUERY_HEADS = 32
BFLOAT16 = "bfloat16"
EVEN = "even lengths"
TOLERANCE = 1e-2


class Batch(NamedTuple):
    """`sequences` of `length` tokens, but for one of `longest`, with `tokens` query tokens each."""

    sequences: int
    length: int
    longest: int = 0
    tokens: int = 1

    @property
    def lengths(self) -> np.ndarray:
        lengths = np.array([self.longest or self.length] + [self.length] * (self.sequences - 1))
        return size(lengths, tiny=np.minimum(lengths[:2], 2 * BLOCK)).astype(np.int32)

    def nbytes(self, spec: jaxkv.CacheSpec) -> int:
        """Of K and V."""
        return int(self.lengths.sum()) // BLOCK * spec.bytes_per_block


class Call(NamedTuple):
    query: jax.Array
    cache: jaxkv.Cache
    tables: np.ndarray
    lengths: np.ndarray


STANDARD = Batch(64, 2048)


def calls(batch: Batch, format: str = BFLOAT16) -> list[Call]:
    """Calls with a pool each, which their tables fill."""
    lengths, workload = batch.lengths, Workload(format)
    used = np.arange(lengths.max() // BLOCK) < lengths[:, None] // BLOCK
    blocks = int(used.sum())
    query = normal((len(lengths), batch.tokens, QUERY_HEADS, HEAD_DIM))
    result = []
    for seed in range(size(2, tiny=1) * rotation(batch.nbytes(kv_spec()))):
        pools = (normal((blocks, BLOCK, HEADS, HEAD_DIM), seed=2 * seed + i) for i in (1, 2))
        cache = jaxkv.wrap(kv_spec(), *pools)
        if format != BFLOAT16:
            cache = quantized(cache, workload)
        tables = np.full(used.shape, -1, np.int32)
        [tables[used]] = id_sets(blocks, blocks, 1, seed=seed)
        result.append(Call(query, cache, tables, lengths))
    return result


@functools.partial(jax.jit, static_argnums=1)
def quantized(cache: jaxkv.Cache, workload: Workload) -> jaxkv.Cache:
    scales = (0.03, 0.03) if workload.format.endswith("static") else None
    return jaxkv.convert(cache, format=workload.spec.format, scales=scales)


@jax.jit
def _error(output: jax.Array, call: Call) -> jax.Array:
    """Of the first sequence, against float32 attention with no matrix product to tune."""
    slots = (call.tables[0, :, None] * BLOCK + jnp.arange(BLOCK)).ravel()
    key, value = (x[:, None, :, None] for x in jaxkv.load(call.cache, slots, dtype=jnp.float32))
    query = call.query[0].reshape(-1, HEADS, QUERY_HEADS // HEADS, HEAD_DIM)
    ends = call.lengths[0] - jnp.arange(len(query))[::-1]
    visible = (jnp.arange(len(slots))[:, None] < ends)[..., None, None, None]
    logits = (query * key).sum(-1, keepdims=True) * HEAD_DIM**-0.5
    expected = (jax.nn.softmax(logits, axis=0, where=visible) * value).sum(0)
    return worst_error(output[0], expected)


@functools.cache
def time_jaxkv(batch: Batch, format: str = BFLOAT16) -> tuple[float, bool]:
    inputs = calls(batch, format)
    seconds, outputs = time_reads(jaxkv.attend, inputs)
    return seconds, all(_error(*pair) < TOLERANCE for pair in zip(outputs, inputs, strict=True))


def time_rival(attention: plain.Attention, batch: Batch) -> float:
    inputs = calls(batch)
    pools = [(call.query, *call.cache.arrays, call.tables, call.lengths) for call in inputs]
    seconds, outputs = time_reads(jax.jit(attention), pools)
    if worst_error(outputs[0], jaxkv.attend(*inputs[0])) > TOLERANCE:
        raise RuntimeError(f"{attention.__name__} and jaxkv disagree")
    return seconds


def measure(batch: Batch, format: str, names: Sequence[str], targets: Sequence[Target]) -> Result:
    nbytes = batch.nbytes(Workload(format).spec)
    rivals = {
        CEILING: lambda: memory_seconds(nbytes),
        CUDNN: lambda: time_rival(plain.with_paged_cudnn, batch) if on_gpu() else None,
        XLA: lambda: time_rival(plain.with_dense_cudnn, batch),
        BFLOAT16: lambda: time_jaxkv(STANDARD)[0],
        EVEN: lambda: time_jaxkv(STANDARD)[0],
    }
    times = {name: rivals[name]() for name in (CEILING, *names)}
    return Result(*time_jaxkv(batch, format), nbytes, times, targets)


def run() -> Iterator[Row]:
    def row(work: str, batch: Batch, format: str, rivals: Sequence[str], *targets: Target) -> Row:
        name = f"Attention, {format}, {work}"
        return Row(name, functools.partial(measure, batch, format, rivals, targets))

    level = as_fast(CUDNN, LEVEL)
    yield row("64 x 2,048", STANDARD, BFLOAT16, [CUDNN, XLA], as_fast(CEILING, 0.9), level)
    yield row("8 x 8,192", Batch(8, 8192), BFLOAT16, [CUDNN, XLA], level)
    yield row("1 x 32,768", Batch(1, 32768), BFLOAT16, [CUDNN, XLA], level)
    for format in ("FP8 static", "FP8 per token"):
        yield row("64 x 2,048", STANDARD, format, [BFLOAT16], as_fast(BFLOAT16, 1.6))
    yield row("64 x 2,048", STANDARD, "NVFP4", [BFLOAT16], as_fast(BFLOAT16, 2.5))
    yield row("64 x 2,048", STANDARD, "INT8 per token", [BFLOAT16])
    yield row("63 x 1,024 and 1 x 66,560", Batch(64, 1024, longest=66560), BFLOAT16, [EVEN])
    yield row("64 x 2,048, 4 query tokens", STANDARD._replace(tokens=4), BFLOAT16, [])
