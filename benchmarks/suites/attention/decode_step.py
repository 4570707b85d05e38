"""One decode step of a model shaped like Llama-3-8B, with 2,048 tokens in each sequence.

The two versions differ only in how they store K and V and attend. Every layer has its own part of
the cache but the same random weights. Those are many times L2, so each layer reads them from memory
as it would its own, and one layer is compiled in place of 32.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import plain_attention as plain
from benchmarks.harness.data import id_sets, normal, size, worst_error
from benchmarks.harness.results import XLA, Result, Row, within
from benchmarks.harness.timing import time_updates
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, kv_spec
from benchmarks.suites.attention.decode import QUERY_HEADS

Pools = tuple[jax.Array, ...]  # K and V, each [L, P, S, H, D]
Weights = dict[str, jax.Array]
Mixer = Callable[..., tuple[Pools, jax.Array]]


def with_jaxkv(
    pools: Pools, layer: jax.Array, qkv: list[jax.Array], tables: jax.Array, lengths: jax.Array
) -> tuple[Pools, jax.Array]:
    cache = jaxkv.wrap(kv_spec(num_layers=len(pools[0])), *pools)
    slots = jaxkv.slots_for(tables, lengths[:, None] - 1, BLOCK)
    cache = jaxkv.store(cache, slots, *qkv[1:], layer=layer)
    return cache.arrays, jaxkv.attend(qkv[0], cache, tables, lengths, layer=layer)


def with_plain_jax(
    attention: plain.Attention,
    pools: Pools,
    layer: jax.Array,
    qkv: list[jax.Array],
    tables: jax.Array,
    lengths: jax.Array,
) -> tuple[Pools, jax.Array]:
    """The layer goes into the block ids, so that no layer is sliced out of the pool."""
    tables += layer * pools[0].shape[1]
    entries, offsets = jnp.divmod(lengths - 1, BLOCK)
    slots = tables[jnp.arange(len(tables)), entries] * BLOCK + offsets
    keys, values = (
        pool.reshape(-1, HEADS, HEAD_DIM)
        .at[slots]
        .set(new[:, 0], unique_indices=True, mode="drop")
        .reshape(-1, *pool.shape[2:])
        for pool, new in zip(pools, qkv[1:], strict=True)
    )
    output = attention(qkv[0], keys, values, tables, lengths)
    return (keys.reshape(pools[0].shape), values.reshape(pools[1].shape)), output


def step(
    mixer: Mixer,
    state: tuple[Pools, jax.Array],
    w: Weights,
    tokens: jax.Array,
    tables: jax.Array,
    lengths: jax.Array,
) -> tuple[Pools, jax.Array]:
    """The new pools and the logits."""
    frequencies = 5e5 ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = (lengths - 1)[:, None, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

    def run_layer(layer: jax.Array, carry: tuple[Pools, jax.Array]) -> tuple[Pools, jax.Array]:
        pools, x = carry
        heads = (_normalize(x) @ w["qkv"]).reshape(len(x), 1, -1, HEAD_DIM)
        q, k, v = jnp.split(heads, [QUERY_HEADS, QUERY_HEADS + HEADS], axis=2)
        pools, mixed = mixer(pools, layer, [rotate(q), rotate(k), v], tables, lengths)
        x += mixed.reshape(len(x), -1) @ w["out"]
        gate, up = jnp.split(_normalize(x) @ w["gate_up"], 2, axis=-1)
        return pools, x + (jax.nn.silu(gate) * up) @ w["down"]

    pools, _ = state
    pools, x = jax.lax.fori_loop(0, len(pools[0]), run_layer, (pools, w["embedding"][tokens]))
    return pools, _normalize(x) @ w["head"]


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


@functools.partial(jax.jit, static_argnums=0)
def random_pools(blocks: int) -> Pools:
    shape = (size(32, tiny=2), blocks, BLOCK, HEADS, HEAD_DIM)
    return tuple(jnp.broadcast_to(normal(shape[1:], seed=seed), shape) for seed in (10, 11))


def measure(batch: int) -> Result:
    batch, length = size((batch, 2048), tiny=(2, 2 * BLOCK))
    blocks, weights = batch * length // BLOCK, random_weights()
    tables = np.stack(id_sets(blocks, length // BLOCK, batch))
    inputs = [(weights, np.arange(batch), tables, np.full(batch, length))]
    pools = random_pools(blocks)

    def time(mixer: Mixer) -> tuple[float, jax.Array]:
        nonlocal pools
        state = pools, jnp.zeros((batch, len(weights["embedding"])), jnp.bfloat16)
        seconds, (pools, logits) = time_updates(functools.partial(step, mixer), state, inputs)
        return seconds, logits

    seconds, logits = time(with_jaxkv)
    versions = (plain.with_products, plain.with_dense_cudnn)
    rivals = [time(functools.partial(with_plain_jax, version)) for version in versions]
    correct = all(worst_error(logits, theirs) < 0.1 for _, theirs in rivals)
    best = min(theirs for theirs, _ in rivals)
    return Result(seconds, correct, rivals={XLA: best}, targets=[within(XLA)])


def run() -> Iterator[Row]:
    for batch in (1, 16, 64):
        yield Row(f"Decode step, batch {batch}", functools.partial(measure, batch))
