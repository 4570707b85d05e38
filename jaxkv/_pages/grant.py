"""Decides which rows grow, and into which blocks.

On a GPU the kernel launches are most of the time, and each scatter is one, so there are few. Every
index is in range, as `checkify.index_checks` reports any other, even one that JAX is told to drop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._pages import prefix_sums
from jaxkv._pages.state import Pages, blocks_for, iota


class Grant(NamedTuple):
    """The new state, and what the cache needs to match it."""

    pages: Pages
    granted: jax.Array  # [B]
    src_blocks: jax.Array  # [B]: the shared block that a row leaves, or -1
    dst_blocks: jax.Array  # [B]: its copy, or -1
    new_blocks: jax.Array  # [P]: the first `num_new` were free, and are now held
    num_new: jax.Array


@jax.jit
def grant(pages: Pages, counts: jax.Array) -> Grant:
    """The same result as serving the rows one by one, each from the lowest free blocks."""
    tables, lengths, holders, size = pages.tables, pages.lengths, pages.holders, pages.block_size
    rows, width, num_blocks = iota(len(tables)), tables.shape[1], len(holders)

    # A row's tail is its partly filled block.
    has_tail = lengths % size > 0
    tails = tables[rows, jnp.minimum(lengths // size, width - 1)]
    asks = (counts > 0) & (counts <= width * size - lengths) & (~has_tail | (tails >= 0))
    writes_tail = asks & has_tail
    tails = jnp.where(writes_tail, tails, 0)

    # A tail is copied, except by the last of its holders if all of them write to it.
    idle_holders = holders.at[tails].add(-writes_tail.astype(jnp.int32))
    last_writer = jnp.full_like(holders, -1).at[tails].max(jnp.where(writes_tail, rows, -1))
    keeps = writes_tail & (idle_holders[tails] == 0) & (last_writer[tails] == rows)
    copies = writes_tail & ~keeps

    # A row replaces its table's entries from `first` on, with free blocks from rank `starts` on.
    first = blocks_for(lengths, size) - copies.astype(jnp.int32)
    needs = jnp.where(asks, blocks_for(lengths + jnp.where(asks, counts, 0), size) - first, 0)
    ends = prefix_sums.inclusive(needs)
    starts = ends - needs
    ranks, num_free = prefix_sums.ranks(holders == 0)
    served = ends <= num_free
    num_new = jnp.where(served, ends, 0).max()

    # The free blocks in order, then the others. As a permutation, it has no index twice.
    blocks = iota(num_blocks)
    places = jnp.where(holders == 0, ranks, num_free + (blocks - ranks))
    free = jnp.zeros_like(holders).at[places].set(blocks, unique_indices=True)

    offsets = iota(width)[None] - first[:, None]
    is_new = served[:, None] & (offsets >= 0) & (offsets < needs[:, None])
    tables = jnp.where(is_new, free[jnp.where(is_new, starts[:, None] + offsets, 0)], tables)
    copies &= served
    holders = jnp.where(places < num_new, 1, holders).at[tails].add(-copies.astype(jnp.int32))

    # After a shortage, a tail's last holder may find that another was refused, and still holds it.
    grows = asks & (served | (needs == 0)) & (~keeps | (holders[tails] == 1))
    return Grant(
        Pages(tables, lengths + jnp.where(grows, counts, 0), holders, size),
        granted=grows | (counts <= 0),
        src_blocks=jnp.where(copies, tails, -1),
        dst_blocks=jnp.where(copies, free[jnp.where(copies, starts, 0)], -1),
        new_blocks=free,
        num_new=num_new,
    )
