"""One decode step of a model shaped like Llama-3-8B, with 2,048 tokens in each sequence.

The versions differ only in how they rotate Q and K, store K and V, and attend. The rival is XLA's
scatter with cuDNN's paged attention, always in bfloat16, as it reads no quantized cache.

Every layer has its own part of the cache but the same random weights. Those are many times L2, so
each layer reads them from memory as it would its own, and one layer is compiled in place of 32.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import plain_attention as plain
from benchmarks.harness.data import id_sets, normal, on_gpu, size, worst_error
from benchmarks.harness.results import CUDNN, Result, Row, as_fast
from benchmarks.harness.timing import time_updates
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, Workload
from benchmarks.suites.attention.decode import BFLOAT16, QUERY_HEADS

Weights = dict[str, jax.Array]
State = tuple[jaxkv.Cache, jax.Array]


class Batch(NamedTuple):
    """What all layers share."""

    tables: jax.Array
    lengths: jax.Array
    slots: jax.Array  # [B, 1]
    cos: jax.Array  # [B, 1, D / 2]
    sin: jax.Array


Mixer = Callable[[jaxkv.Cache, jax.Array, jax.Array, Batch], State]


def with_jaxkv(cache: jaxkv.Cache, layer: jax.Array, qkv: jax.Array, batch: Batch) -> State:
    tables, lengths, slots, cos, sin = batch
    cache, query = jaxkv.rotate_and_store(cache, slots, qkv, cos, sin, layer=layer)
    return cache, jaxkv.attend(query, cache, tables, lengths, layer=layer)


def with_cudnn(cache: jaxkv.Cache, layer: jax.Array, qkv: jax.Array, batch: Batch) -> State:
    """The layer goes into the block ids, so that no layer is sliced out of the pool."""
    *heads, value = jnp.split(qkv, [QUERY_HEADS, QUERY_HEADS + HEADS], axis=2)
    query, key = (plain.rotate(x, batch.cos[:, None], batch.sin[:, None]) for x in heads)
    first, shape = layer * cache.num_blocks, cache.arrays[0].shape
    keys, values = (
        pool.reshape(-1, HEADS, HEAD_DIM)
        .at[batch.slots[:, 0] + first * BLOCK]
        .set(new[:, 0], unique_indices=True, mode="drop")
        .reshape(-1, *shape[2:])
        for pool, new in zip(cache.arrays, (key, value), strict=True)
    )
    attention = plain.with_paged_cudnn if on_gpu() else plain.with_products
    output = attention(query, keys, values, batch.tables + first, batch.lengths)
    return jaxkv.wrap(cache.spec, keys.reshape(shape), values.reshape(shape)), output


def step(
    mixer: Mixer, state: State, w: Weights, tokens: jax.Array, tables: jax.Array, lengths: jax.Array
) -> State:
    """The new cache and the logits."""
    positions = lengths[:, None] - 1
    angles = positions[..., None] * 5e5 ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    slots = jaxkv.slots_for(tables, positions, BLOCK)
    batch = Batch(tables, lengths, slots, jnp.cos(angles), jnp.sin(angles))

    def run_layer(layer: jax.Array, carry: State) -> State:
        cache, x = carry
        qkv = (_normalize(x) @ w["qkv"]).reshape(len(x), 1, -1, HEAD_DIM)
        cache, mixed = mixer(cache, layer, qkv, batch)
        x += mixed.reshape(len(x), -1) @ w["out"]
        gate, up = jnp.split(_normalize(x) @ w["gate_up"], 2, axis=-1)
        return cache, x + (jax.nn.silu(gate) * up) @ w["down"]

    cache, _ = state
    cache, x = jax.lax.fori_loop(
        0, len(cache.arrays[0]), run_layer, (cache, w["embedding"][tokens])
    )
    return cache, _normalize(x) @ w["head"]


def _normalize(x: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype)


@jax.jit
def random_weights() -> Weights:
    width, hidden, vocabulary = size((4096, 14336, 128256), tiny=(64, 96, 128))
    shapes = {
        "qkv": (width, (QUERY_HEADS + 2 * HEADS) * HEAD_DIM),
        "out": (QUERY_HEADS * HEAD_DIM, width),
        "gate_up": (width, 2 * hidden),
        "down": (hidden, width),
        "head": (width, vocabulary),
    }
    weights = {
        name: normal(shape, seed=seed) * shape[0] ** -0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }
    # Random values average out. This makes what is left of them show in the logits.
    weights["out"] *= 8
    return weights | {"embedding": normal((vocabulary, width), seed=len(shapes))}


@functools.partial(jax.jit, donate_argnums=0)
def fill(cache: jaxkv.Cache) -> jaxkv.Cache:
    """With five values that every format holds exactly, so that all give the rival's logits."""
    shape = (cache.num_blocks * BLOCK, HEADS, HEAD_DIM)
    kv = [0.75 * jnp.round(normal(shape, seed=seed) / 0.75).clip(-2, 2) for seed in (10, 11)]

    def store(layer: jax.Array, cache: jaxkv.Cache) -> jaxkv.Cache:
        return jaxkv.store(cache, jnp.arange(shape[0]), *kv, layer=layer)

    return jax.lax.fori_loop(0, len(cache.arrays[0]), store, cache)


@functools.cache
def time_step(mixer: Mixer, format: str, batch: int) -> tuple[float, np.ndarray]:
    """Seconds per step, and its logits."""
    length = size(2048, tiny=2 * BLOCK)
    blocks, weights = batch * length // BLOCK, random_weights()
    tables = np.stack(id_sets(blocks, length // BLOCK, batch))
    inputs = [(weights, np.arange(batch), tables, np.full(batch, length))]
    spec = dataclasses.replace(Workload(format).spec, num_layers=size(32, tiny=2))
    logits = jnp.zeros((batch, len(weights["embedding"])), jnp.bfloat16)
    state = fill(jaxkv.allocate(spec, blocks)), logits
    seconds, (_, logits) = time_updates(functools.partial(step, mixer), state, inputs)
    return seconds, np.asarray(logits)


def measure(format: str, batch: int) -> Result:
    batch = size(batch, tiny=2)
    seconds, logits = time_step(with_jaxkv, format, batch)
    theirs, expected = time_step(with_cudnn, BFLOAT16, batch)
    targets = [as_fast(CUDNN, 1.03)] if format == BFLOAT16 else []
    return Result(seconds, worst_error(logits, expected) < 0.1, None, {CUDNN: theirs}, targets)


def run() -> Iterator[Row]:
    for batch in (1, 16, 64):
        yield Row(f"Decode step, batch {batch}", functools.partial(measure, BFLOAT16, batch))
        for format in ("FP8 per token", "NVFP4"):
            yield Row(
                f"Decode step, batch {batch}, {format}", functools.partial(measure, format, batch)
            )
