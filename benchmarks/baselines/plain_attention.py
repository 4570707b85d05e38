"""Paged decode attention without jaxkv: plain JAX, and cuDNN through a private part of JAX.

Each takes a query `[B, T, Hq, D]`, K and V pools `[P, S, H, D]`, block tables and lengths.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.harness.data import on_gpu

Attention = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def _gather(pool: jax.Array, tables: jax.Array) -> jax.Array:
    return pool.at[tables].get(mode="clip").reshape(len(tables), -1, *pool.shape[2:])


def with_products(
    query: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Gathers the blocks, then leaves two matrix products and a softmax to XLA."""
    key, value = _gather(keys, tables), _gather(values, tables)
    tokens, width = query.shape[1], query.shape[3]
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, width)
    logits = jnp.einsum("bthgd,bshd->bhgts", grouped, key, preferred_element_type=jnp.float32)
    ends = lengths[:, None] - jnp.arange(tokens)[::-1]
    visible = jnp.arange(key.shape[1]) < ends[:, None, None, :, None]
    weights = jax.nn.softmax(logits * width**-0.5, where=visible).astype(value.dtype)
    return jnp.einsum("bhgts,bshd->bthgd", weights, value).reshape(query.shape)


def with_dense_cudnn(
    query: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Gathers the blocks for JAX's public fused attention. T must be 1."""
    return jax.nn.dot_product_attention(
        query,
        _gather(keys, tables),
        _gather(values, tables),
        key_value_seq_lengths=lengths,
        implementation="cudnn" if on_gpu() else "xla",
    )


def with_paged_cudnn(
    query: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Reads the pages in place. T must be 1, and the pool as large as the tables."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

    pages = tables[:, None, :, None]
    options = {"scale": query.shape[3] ** -0.5, "mask_type": MaskType.PADDING}
    ones = jnp.ones_like(lengths)
    return paged_attention(query, keys, values, ones, lengths, pages, pages, **options)  # type: ignore
