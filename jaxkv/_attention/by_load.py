"""Attention from `load` and JAX's own operations, for the calls that the kernel does not serve."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._attention.plan import Options
from jaxkv._cache.cache import Cache
from jaxkv._tokens.values import load

CHUNK = 512
"""Tokens of each sequence that are loaded at a time."""

_Partial = tuple[jax.Array, jax.Array, jax.Array]  # the largest logit, and two sums in its units


def attend_by_load(
    query: jax.Array,
    cache: Cache,
    tables: jax.Array,
    lengths: jax.Array,
    layer: jax.Array | None,
    *,
    options: Options,
) -> jax.Array:
    """An online softmax over chunks, so that time follows the longest sequence, not the table."""
    spec, (batch, tokens, _, width) = cache.spec, query.shape
    capacity = tables.shape[1] * spec.block_size
    reach = min(options.window + tokens - 1, 2**31 - 1)
    chunk = min(CHUNK, capacity, reach)

    lengths = jnp.maximum(lengths, 0)[:, None]
    end = jnp.minimum(lengths, capacity)
    if layer is not None:
        layer = jnp.broadcast_to(layer, (batch,))
        end = jnp.where(((layer >= 0) & (layer < (spec.num_layers or 1)))[:, None], end, 0)
    begin = jnp.clip(lengths - reach, 0, end)
    own = lengths - tokens + jnp.arange(tokens, dtype=jnp.int32)[None]  # Each query's position.

    # Products take the query's type if that holds every stored value exactly, and else float32.
    exact = not cache.scales and (spec._dtype == query.dtype or spec._dtype.itemsize == 1)
    dtype = query.dtype if exact else jnp.float32
    precision = "highest" if query.dtype == jnp.float32 else "high"
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    grouped = query.reshape(batch, tokens, spec.num_heads, -1, width).astype(dtype)

    def read(slots: jax.Array, layer: jax.Array | None) -> tuple[jax.Array, ...]:
        return load(cache, slots, layer=layer, dtype=dtype)

    def add_chunk(step: jax.Array | int, partial: _Partial) -> _Partial:
        positions = begin + step * chunk + jnp.arange(chunk, dtype=jnp.int32)[None]  # [B, n]
        blocks = jnp.take_along_axis(tables, positions // spec.block_size, axis=1, mode="clip")
        live = (positions < end) & (blocks >= 0) & (blocks < cache.num_blocks)
        slots = jnp.where(live, blocks * spec.block_size + positions % spec.block_size, -1)
        key, value = jax.vmap(read)(slots, layer)  # Zeros, whatever the bytes, where not live.

        logits = product("bthgd,bnhd->bhtgn", grouped, key) * options.scale
        if options.soft_cap:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        age = own[:, :, None] - positions[:, None]
        visible = live[:, None] & (age >= 0) & (age < options.window)
        logits = jnp.where(visible[:, None, :, None], logits, -jnp.inf)

        before, total, sums = partial
        top = jnp.maximum(before, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - top), jnp.exp(before - top)
        total = total * decay + weights.sum(-1, keepdims=True)
        return top, total, sums * decay + product("bhtgn,bnhd->bhtgd", weights.astype(dtype), value)

    zeros = jnp.zeros((batch, spec.num_heads, tokens, grouped.shape[3], 1), jnp.float32)
    zeros = _varying_like(zeros, query, cache, tables, lengths, layer)
    partial = zeros + jnp.finfo(jnp.float32).min, zeros, zeros.repeat(spec._widths[1], -1)
    if chunk == min(capacity, reach):
        _, total, sums = add_chunk(0, partial)
    else:
        steps = ((end - begin).max() + chunk - 1) // chunk
        _, total, sums = jax.lax.fori_loop(0, steps, add_chunk, partial)
    output = sums / jnp.where(total == 0, 1, total)
    return output.swapaxes(1, 2).reshape(*query.shape[:3], -1).astype(query.dtype)


def _varying_like(x: jax.Array, *trees: Any) -> jax.Array:
    """Inside `shard_map`, a loop's state must vary from the start as what it is made of does."""
    axes = (jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(trees))
    return jax.lax.pcast(x, tuple(frozenset().union(*axes)), to="varying")
