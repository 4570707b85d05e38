"""A serving step's cache and attention without jaxkv: XLA's scatter, and cuDNN.

JAX has no attention for a flat batch over pages. So the decodes take one call, and the few chunks
of prompts are padded into a batch of their own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.baselines import plain_attention as plain
from benchmarks.harness.data import on_gpu

Pools = tuple[jax.Array, ...]  # K and V, each [L, P, S, H, D]


class Step(NamedTuple):
    """What all layers share."""

    tables: jax.Array  # [B, M]
    lengths: jax.Array  # [B]
    starts: jax.Array  # [B + 1]
    positions: jax.Array  # [N]
    slots: jax.Array  # [N], and negative for padding
    rows: jax.Array  # [N]
    chunks: jax.Array  # the rows that have several tokens, then B

    @classmethod
    def of(
        cls,
        tables: jax.Array,
        lengths: jax.Array,
        starts: jax.Array,
        block: int,
        num_tokens: int,
        max_prompts: int,
    ) -> "Step":
        tokens = jnp.arange(num_tokens)
        rows = (tokens[:, None] >= starts[1:-1]).sum(1)
        positions = jnp.where(tokens < starts[-1], lengths[rows] + tokens - starts[rows + 1], -1)
        slots = tables[rows, positions // block] * block + positions % block
        slots = jnp.where(positions < 0, -1, slots)
        [chunks] = jnp.nonzero(jnp.diff(starts) > 1, size=max_prompts, fill_value=len(tables))
        return cls(tables.clip(0), lengths, starts, positions, slots, rows, chunks)


def attention(
    step: Step, pools: Pools, layer: jax.Array, qkv: Any, cos: jax.Array, sin: jax.Array
) -> tuple[Pools, jax.Array]:
    """The layer goes into the block ids, so that no layer is sliced out of the pool."""
    (layers, blocks, block, *token), rows = pools[0].shape, len(step.tables)
    q, k = (plain.rotate(x, cos[:, None], sin[:, None]) for x in qkv[:2])
    beyond = layers * blocks * block + jnp.arange(len(q))
    slots = jnp.where(step.slots < 0, beyond, step.slots + layer * blocks * block)
    keys, values = (
        pool.reshape(-1, *token)
        .at[slots]
        .set(new, unique_indices=True, mode="drop")
        .reshape(-1, block, *token)
        for pool, new in zip(pools, (k, qkv[2]), strict=True)
    )
    tables, counts = step.tables + layer * blocks, jnp.diff(step.starts)
    lengths = jnp.where(counts == 1, step.lengths, 1)
    output = _decode(_take(q, step.starts[:-1]), keys, values, tables, lengths)[step.rows]
    if len(q) > rows:
        past = [plain.gather(pool, _take(tables, step.chunks)) for pool in (keys, values)]
        chunks = _chunks(step, (q, k, qkv[2]), past)
        output = jnp.where(counts[step.rows, None, None] > 1, chunks, output)
    output = jnp.where(step.positions[:, None, None] < 0, 0, output)
    return (keys.reshape(pools[0].shape), values.reshape(pools[1].shape)), output


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="clip")


def _decode(
    query: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array
) -> jax.Array:
    if not on_gpu():
        return plain.with_products(query[:, None], keys, values, tables, lengths)[:, 0]
    return plain.with_paged_cudnn(query[:, None], keys, values, tables, lengths)[:, 0]


def _chunks(step: Step, qkv: tuple[jax.Array, ...], past_kv: list[jax.Array]) -> jax.Array:
    """cuDNN's causal mask starts at the first key, so chunks and their pasts take a call each."""
    tokens, counts = jnp.arange(len(step.rows)), jnp.diff(step.starts)
    count, past = (
        x.at[step.chunks].get(mode="fill", fill_value=0) for x in (counts, step.lengths - counts)
    )
    padded = [_take(x, step.starts[step.chunks, None] + tokens) for x in qkv]
    chunk = (step.rows[:, None] == step.chunks).argmax(1)
    own, own_lse, old, old_lse = (
        x[chunk, tokens - step.starts[step.rows]]
        for x in (
            *_dense(padded, (count, count), causal=True),
            *_dense([padded[0], *past_kv], (count, past), causal=False),
        )
    )
    share = jnp.where(past[chunk, None] > 0, jax.nn.sigmoid(old_lse - own_lse), 0)[..., None]
    return (share * old + (1 - share) * own).astype(qkv[0].dtype)


def _dense(
    qkv: list[jax.Array], counts: tuple[jax.Array, jax.Array], causal: bool
) -> tuple[jax.Array, jax.Array]:
    """The output and its lse. JAX's public call rounds the lse to the query's dtype."""
    (query, key, value), lengths = qkv, [jnp.maximum(x, 1) for x in counts]
    if not on_gpu():
        return jax.nn.dot_product_attention(
            *(x.astype(jnp.float32) for x in qkv),
            is_causal=causal,
            query_seq_lengths=lengths[0],
            key_value_seq_lengths=lengths[1],
            return_residual=True,
        )
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    output, lse = dot_product_attention(
        query,
        key,
        value,
        q_seqlen=lengths[0],
        kv_seqlen=lengths[1],
        scale=query.shape[-1] ** -0.5,
        mask_type=MaskType.PADDING_CAUSAL if causal else MaskType.PADDING,
        return_residual=True,
    )
    return output, lse.swapaxes(1, 2)
