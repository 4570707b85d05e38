"""Cost follows the work, not the pool's size; and a whole step compiles about as fast as JAX's."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkv
from benchmarks.harness.data import normal, relative_error, size
from benchmarks.harness.results import XLA, Result, Row, within
from benchmarks.harness.timing import SMALL_CALLS, time_blocking
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, Workload, kv_spec
from benchmarks.suites.moves import copies
from benchmarks.suites.moves.pools import random_pool
from benchmarks.suites.tokens.stores import holds_inputs, time_load, time_store

SMALL_POOL = "the same on a tenth of the pool"
FEW_TOKENS = "a tenth of the tokens"
_SAME = within(SMALL_POOL, 1.05)

Timer = Callable[[Workload], tuple[float, bool]]


def _store(workload: Workload) -> tuple[float, bool]:
    seconds, cache = time_store(workload, SMALL_CALLS if workload.tokens < 1000 else 32)
    return seconds, holds_inputs(workload, cache)


def _load(workload: Workload) -> tuple[float, bool]:
    return time_load(workload, time_store(workload).cache)


def measure_pool(timer: Timer, workload: Workload) -> Result:
    small, small_correct = timer(workload)
    seconds, correct = timer(dataclasses.replace(workload, pool_factor=10 * workload.pool_factor))
    return Result(seconds, correct and small_correct, rivals={SMALL_POOL: small}, targets=[_SAME])


def measure_small_block_store(workload: Workload) -> Result:
    result = measure_pool(_store, workload)
    rivals = {**result.rivals, "5 us": 5e-6}
    return dataclasses.replace(result, rivals=rivals, targets=[_SAME, within("5 us")])


def measure_tokens(timer: Timer, workload: Workload) -> Result:
    few, few_correct = timer(workload)
    seconds, correct = timer(dataclasses.replace(workload, tokens=10 * workload.tokens))
    targets = [within(FEW_TOKENS, 10)]
    return Result(seconds, correct and few_correct, rivals={FEW_TOKENS: few}, targets=targets)


def measure_copy_pool() -> Result:
    small, small_correct = copies.time_copy(jaxkv.copy_blocks, copies.pool(4))
    large = jaxkv.allocate_like(pool := copies.pool(4), 10 * pool.num_blocks)
    for part in jnp.arange(large.num_blocks).reshape(10, -1):
        large = _fill(pool, large, part)
    seconds, correct = copies.time_copy(jaxkv.copy_blocks, large)
    return Result(seconds, correct and small_correct, rivals={SMALL_POOL: small}, targets=[_SAME])


@partial(jax.jit, donate_argnums=1)
def _fill(source: jaxkv.Cache, target: jaxkv.Cache, blocks: jax.Array) -> jaxkv.Cache:
    return jaxkv.transfer_blocks(source, target, jnp.arange(len(blocks)), blocks)


def _jaxkv_layer(cache: jaxkv.Cache, layer: int, slots: Any, context: Any, x: Any) -> Any:
    cache = jaxkv.store(cache, slots, x, -x, layer=layer)
    return cache, jaxkv.load(cache, context, layer=layer)


def _xla_layer(cache: jaxkv.Cache, layer: int, slots: Any, context: Any, x: Any) -> Any:
    arrays = [
        array.at[layer, slots // BLOCK, slots % BLOCK].set(new, unique_indices=True, mode="drop")
        for array, new in zip(cache.arrays, (x, -x), strict=True)
    ]
    loaded = [array[layer, context // BLOCK, context % BLOCK] for array in arrays]
    return jax.tree.unflatten(jax.tree.structure(cache), arrays), loaded


def time_compile(layer_step: Callable[..., Any]) -> tuple[float, jax.Array]:
    """Seconds to trace and compile unrolled layers that each store, load and attend; its output."""
    layers = size(32, tiny=2)
    cache = random_pool(kv_spec(num_layers=layers), 64)
    batches = itertools.count(8)  # A new shape each time, which no cache of JAX's has seen.

    def step(cache: jaxkv.Cache, slots: jax.Array, context: jax.Array, x: jax.Array) -> Any:
        for layer in range(layers):
            cache, (keys, values) = layer_step(cache, layer, slots, context, x)
            weights = jax.nn.softmax((keys * x[:, None]).sum(-1, keepdims=True), axis=1)
            x = (weights * values).sum(1)
        return cache, x

    compiled: Any = None
    batch = 0

    def compile_step() -> None:
        nonlocal compiled, batch
        batch = next(batches)
        slots = jax.ShapeDtypeStruct((batch,), jnp.int32)
        context = jax.ShapeDtypeStruct((batch, BLOCK), jnp.int32)
        x = jax.ShapeDtypeStruct((batch, HEADS, HEAD_DIM), jnp.bfloat16)
        compiled = jax.jit(step, donate_argnums=0).lower(cache, slots, context, x).compile()

    seconds = time_blocking(compile_step, repeats=1)
    context = jnp.arange(batch * BLOCK, dtype=jnp.int32).reshape(batch, BLOCK)
    return seconds, compiled(cache, context[:, -1], context, normal((batch, HEADS, HEAD_DIM)))[1]


def measure_compile() -> Result:
    xla, expected = time_compile(_xla_layer)
    seconds, output = time_compile(_jaxkv_layer)
    correct = bool(relative_error(output, expected) < 0.05)
    return Result(seconds, correct, rivals={XLA: xla}, targets=[within(XLA, 1.5)])


def run() -> Iterator[Row]:
    plain = Workload(tokens=6400)
    per_block = Workload("FP8 per block", tokens=6400, whole_blocks=True)
    decode = Workload("FP8 per block", tokens=64, sets=8, pool_factor=64)
    for work, timer, workload in (
        ("Store", _store, plain),
        ("Load", _load, plain),
        ("Per-block store", _store, per_block),
    ):
        yield Row(f"{work}, 10 times the pool", partial(measure_pool, timer, workload))
        yield Row(f"{work}, 10 times the tokens", partial(measure_tokens, timer, workload))
    yield Row(
        "Per-block store of 64 tokens, 10 times the pool",
        partial(measure_small_block_store, decode),
    )
    yield Row("Copy blocks, 10 times the pool", measure_copy_pool)
    yield Row("Trace and compile a 32-layer step", measure_compile)
