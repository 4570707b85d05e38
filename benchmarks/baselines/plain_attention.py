"""Paged decode attention without jaxkv: plain JAX, and cuDNN through a private part of JAX.

Each takes a query `[B, T, Hq, D]`. An `Attention` then takes K and V pools `[P, S, H, D]`, block
tables and lengths.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.harness.data import on_gpu

Attention = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def gather(pool: jax.Array, tables: jax.Array) -> jax.Array:
    return pool.at[tables].get(mode="clip").reshape(len(tables), -1, *pool.shape[2:])


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def with_products(
    query: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Gathers the blocks, then leaves two matrix products and a softmax to XLA."""
    key, value = gather(keys, tables), gather(values, tables)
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
        gather(keys, tables),
        gather(values, tables),
        key_value_seq_lengths=lengths,
        implementation="cudnn" if on_gpu() else "xla",
    )


def with_paged_cudnn(
    query: jax.Array, keys: jax.Array, values: jax.Array, tables: jax.Array, lengths: jax.Array
) -> jax.Array:
    """Reads the pages in place. T must be 1, and the pool a multiple of B blocks."""
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention

    # JAX wants as many entries in the tables as blocks in the pool.
    padding = len(keys) // len(tables) - tables.shape[1]
    pages = jnp.pad(tables, ((0, 0), (0, padding)))[:, None, :, None]
    options = {"scale": query.shape[3] ** -0.5, "mask_type": MaskType.PADDING}
    ones = jnp.ones_like(lengths)
    return paged_attention(query, keys, values, ones, lengths, pages, pages, **options)  # type: ignore


def latent_with_products(
    query: jax.Array, pool: jax.Array, tables: jax.Array, lengths: jax.Array, *, scale: float
) -> jax.Array:
    """MLA over one pool `[P, S, 1, 576]`, gathered as in `with_products`. T must be 1."""
    rows = gather(pool, tables)[:, :, 0]
    return _over_latents(query, rows, jnp.arange(rows.shape[1]) < lengths[:, None], scale)


def sparse_with_products(
    query: jax.Array, pages: jax.Array, slots: jax.Array, *, scale: float
) -> jax.Array:
    """Gathers and dequantizes the rows `[B, 1, K]` of `DSV32_656` pages."""
    rows = pages.reshape(-1, 656).at[slots[:, 0]].get(mode="clip")
    codes, scales, tail = jnp.split(rows, [512, 528], -1)
    groups = codes.view(jnp.float8_e4m3fn).reshape(*rows.shape[:2], 4, -1).astype(jnp.float32)
    values = (groups * scales.view(jnp.float32)[..., None]).reshape(codes.shape)
    latents = jnp.concatenate([values.astype(jnp.bfloat16), tail.view(jnp.bfloat16)], -1)
    return _over_latents(query, latents, slots[:, 0] >= 0, scale)


def _over_latents(query: jax.Array, rows: jax.Array, visible: jax.Array, scale: float) -> jax.Array:
    logits = jnp.einsum("bthd,bsd->bths", query, rows, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(logits * scale, where=visible[:, None, None]).astype(rows.dtype)
    return jnp.einsum("bths,bsd->bthd", weights, rows[..., :512])
