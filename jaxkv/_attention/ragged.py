"""Flat batches, in which each sequence has its own number of tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices
from jaxkv._tokens import batches
from jaxkv._tokens.values import slots_for
from jaxkv._xla.sharding import replicated


class RaggedTokens(NamedTuple):
    rows: jax.Array
    positions: jax.Array
    slots: jax.Array


jax.export.register_namedtuple_serialization(RaggedTokens, serialized_name="jaxkv.RaggedTokens")


def ragged_tokens(
    block_tables: Indices, lengths: Indices, query_starts: Indices, block_size: int, num_tokens: int
) -> RaggedTokens:
    """Each token's sequence, position and slot in a flat batch, as int32 `[num_tokens]`.

    The first three arguments are those of `attend`. All three results are -1 for padding, and for a
    token that would lie before position 0. A missing block makes only the slot -1.
    """
    block_size = arguments.count("block_size", block_size)
    num_tokens = arguments.count("num_tokens", num_tokens, least=0)
    if query_starts is None:
        raise TypeError("query_starts is required; for a [B, T] batch, use slots_for")
    tables, lengths, starts = jax.tree.map(
        replicated, batch(block_tables, lengths, query_starts, num_tokens)
    )
    tokens = jnp.arange(num_tokens, dtype=jnp.int32)
    if not len(lengths):
        return RaggedTokens(*(jnp.full_like(tokens, -1) for _ in range(3)))

    # A token's row is the number of sequences that end at or before it.
    ends = starts[1:].clip(0, num_tokens)
    ended = jnp.zeros(num_tokens + 1, jnp.int32).at[ends].add(1)[:-1].cumsum(dtype=jnp.int32)
    rows = jnp.minimum(ended, len(lengths) - 1)
    positions = (jnp.maximum(lengths, 0) - ends)[rows] + tokens
    exists = (ended < len(lengths)) & (positions >= 0)

    slots = jnp.full_like(tokens, -1)
    if width := tables.shape[1]:
        entries, offsets = jnp.divmod(positions, block_size)
        blocks = jnp.where(exists & (entries < width), tables[rows, entries.clip(0, width - 1)], -1)
        slots = slots_for(blocks[:, None], offsets[:, None], block_size)[:, 0]
    return RaggedTokens(jnp.where(exists, rows, -1), jnp.where(exists, positions, -1), slots)


def batch(
    block_tables: Indices, lengths: Indices, query_starts: Indices | None, num_tokens: int
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The arrays that describe a batch, checked against each other."""
    tables = arguments.indices("block_tables", block_tables)
    lengths = arguments.indices("lengths", lengths)
    if tables.ndim != 2:
        raise ValueError(
            f"block_tables must be [B, M], a row for each sequence, got shape {tables.shape}; pad "
            "short rows with -1"
        )
    if lengths.shape != (len(tables),):
        raise ValueError(
            f"lengths must be [{len(tables)}], one for each row of block_tables, got shape "
            f"{lengths.shape}; give padded sequences length 0"
        )
    if query_starts is None:
        return tables, lengths, None
    return tables, lengths, batches.query_starts(query_starts, len(tables), num_tokens)
