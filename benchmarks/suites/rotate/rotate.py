"""From a fused projection to the cache and the query, with Qwen3-8B's heads and QK norm.

In the small rows, eight sets of inputs take turns. They stay in L2, as a projection's output does.
SGLang works out its angles in the kernel, while jaxkv and plain JAX read float32 tables.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkv
from benchmarks.baselines import sglang
from benchmarks.baselines.plain_jax import Arrays, PlainCache
from benchmarks.harness.ceilings import memory_seconds
from benchmarks.harness.data import normal, size, worst_error
from benchmarks.harness.results import CEILING, SGLANG, XLA, Result, Row, as_fast
from benchmarks.harness.timing import SMALL_CALLS, time_updates
from benchmarks.harness.workload import HEAD_DIM, HEADS, Workload

_QUERY_HEADS = 32
_LARGE = 65536
_TOKENS = {
    "bfloat16": (1, 64, 256, _LARGE),
    "FP8 static": (64, _LARGE),
    "FP8 per token": (64, _LARGE),
    "NVFP4": (64, _LARGE),
}


@jax.jit
def _rotate(qkv: jax.Array, cos: jax.Array, sin: jax.Array, norms: Arrays) -> list[jax.Array]:
    """Q, K and V in plain JAX."""
    *heads, value = jnp.split(qkv, (_QUERY_HEADS, _QUERY_HEADS + HEADS), axis=1)
    cos, sin, rotated = cos[:, None], sin[:, None], []
    for x, weight in zip(heads, norms):
        x = x.astype(jnp.float32)
        a, b = jnp.split(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight, 2, -1)
        rotated.append(jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1))
    return [*(x.astype(qkv.dtype) for x in rotated), value]


def _fused(cache: jaxkv.Cache, slots: jax.Array, *arrays: Any) -> tuple[jaxkv.Cache, jax.Array]:
    qkv, cos, sin, norms = arrays
    return jaxkv.rotate_and_store(cache, slots, qkv, cos, sin, norms=norms)


def _time(
    call: Callable[..., Any], cache: Any, inputs: list[tuple[Any, ...]], calls: int, kept: int = 1
) -> tuple[float, Any]:
    """Seconds per `cache, query = call(cache, *arguments)`, the cache and the last `kept` queries.

    XLA does not compute a query that is dropped, unless it comes from a custom call.
    """

    def update(state: Any, *arguments: Any) -> Any:
        # Through the barrier, the old query's buffer is donated to the new one.
        (cache, _), arguments = jax.lax.optimization_barrier(((state[0], state[1][0]), arguments))
        cache, query = call(cache, *arguments)
        return cache, [*state[1][1:], query]

    shape = len(inputs[0][0]), _QUERY_HEADS, HEAD_DIM
    queries = [jnp.zeros(shape, jnp.bfloat16) for _ in range(kept)]
    return time_updates(update, (cache, queries), inputs, calls=calls)


def measure(format: str, tokens: int) -> Result:
    small = tokens < _LARGE
    workload = Workload(
        format, tokens=tokens, sets=8 if small else 4, pool_factor=max(4096 // tokens, 2)
    )
    rows, plain = len(workload.slot_sets[0]), PlainCache(workload)
    # Weights below 1 keep K within what the static scales allow.
    norms = tuple(0.5 + normal((HEAD_DIM,), seed=side) / 16 for side in range(2))
    inputs = []
    for seed, slots in enumerate(workload.slot_sets):
        qkv = normal((rows, _QUERY_HEADS + 2 * HEADS, HEAD_DIM), seed=seed)
        angles = normal((rows, HEAD_DIM // 2), jnp.float32, seed)
        inputs.append((slots, qkv, jnp.cos(angles), jnp.sin(angles), norms))

    @jax.jit
    def in_plain_jax(cache: Arrays, slots: jax.Array, *arrays: Any) -> tuple[Arrays, jax.Array]:
        query, key, value = _rotate(*arrays)
        return plain.store(cache, slots, key, value), query

    calls = SMALL_CALLS if small else len(inputs)
    seconds, (cache, [query]) = _time(_fused, workload.allocate(), inputs, calls)
    query_errors: list[float] = []
    cache_errors: list[float] = []
    for slots, *arrays in inputs:
        expected, *stored = _rotate(*arrays)
        query_errors.append(float(worst_error(query, expected)))  # It is the last call's.
        cache_errors += map(float, map(worst_error, jaxkv.load(cache, slots), stored))
    correct = min(query_errors) < 0.002 and all(
        x < workload.tolerance + 0.002 for x in cache_errors
    )

    # XLA launches several kernels for a call, so fewer calls fill the queue, and compile sooner.
    xla_calls = size(max(calls // 8, len(inputs)), tiny=len(inputs))
    xla_seconds, _ = _time(in_plain_jax, plain.allocate(), inputs, xla_calls, xla_calls)
    rivals: dict[str, float | None] = {XLA: xla_seconds, SGLANG: None}
    if not workload.recipe:
        pool_slots = workload.num_blocks * workload.spec.block_size
        rivals[SGLANG] = sglang.rotate_and_store_seconds(workload.slot_sets, pool_slots, calls)
    if small:
        targets = [as_fast(name, 1) for name in rivals if name == XLA or not workload.recipe]
        return Result(seconds, correct, rivals=rivals, targets=targets)
    nbytes = workload.nbytes + 2 * query.nbytes + 2 * inputs[0][2].nbytes
    rivals[CEILING] = memory_seconds(nbytes)
    return Result(seconds, correct, nbytes, rivals, [as_fast(CEILING, 0.85)])


def run() -> Iterator[Row]:
    for format, counts in _TOKENS.items():
        for tokens in counts:
            work = f"Rotate and store, {format}, {tokens:,} token{'s' * (tokens > 1)}"
            yield Row(work, functools.partial(measure, format, tokens))
