"""Sharing and freeing blocks. These calls rewrite the tables, and need no cache."""

import jax
import jax.numpy as jnp

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices
from jaxkv._pages.state import Pages, blocks_for, expect_pages, iota, per_row
from jaxkv._xla import checks
from jaxkv._xla.sharding import replicated


def fork(pages: Pages, src_rows: Indices, dst_rows: Indices) -> Pages:
    """Each destination drops its blocks and shares its source's, as if all were read first.

    A pair with a row that is negative or too large is skipped. Sources may repeat. A destination
    that repeats gets one of its sources.
    """
    pages = expect_pages(pages)
    src, dst = map(replicated, arguments.index_pairs("rows", src_rows, dst_rows))
    checks.pairs(src, dst, unit="rows", limits=(len(pages.lengths),) * 2)
    return _fork(pages, src, dst)


def truncate(pages: Pages, lengths: Indices) -> Pages:
    """Cuts each row back to at most that length, and frees the blocks that it no longer needs.

    Args:
        lengths: `[B]`. 0 empties a row, and a negative length leaves it alone.
    """
    pages = expect_pages(pages)
    return _truncate(pages, per_row(pages, "lengths", lengths))


def drop_before(pages: Pages, positions: Indices) -> Pages:
    """Frees each row's full blocks that lie wholly before that position. Lengths stay.

    Args:
        positions: `[B]`: the first position that a row still needs, as for a sliding window.
    """
    pages = expect_pages(pages)
    return _drop_before(pages, per_row(pages, "positions", positions))


@jax.jit
def _fork(pages: Pages, src: jax.Array, dst: jax.Array) -> Pages:
    rows = len(pages.lengths)
    live = (src >= 0) & (src < rows) & (dst >= 0) & (dst < rows)
    # A maximum picks the same source for a repeated destination in whatever order it runs.
    chosen = jnp.full(rows, -1, jnp.int32).at[jnp.where(live, dst, 0)].max(jnp.where(live, src, -1))
    source = jnp.where(chosen >= 0, chosen, iota(rows))
    return _with_rows(pages, pages.tables[source], pages.lengths[source])


@jax.jit
def _truncate(pages: Pages, lengths: jax.Array) -> Pages:
    lengths = jnp.where(lengths < 0, pages.lengths, jnp.minimum(lengths, pages.lengths))
    kept = iota(pages.tables.shape[1])[None] < blocks_for(lengths, pages.block_size)[:, None]
    return _with_rows(pages, jnp.where(kept, pages.tables, -1), lengths)


@jax.jit
def _drop_before(pages: Pages, positions: jax.Array) -> Pages:
    first = positions.clip(0, pages.lengths) // pages.block_size
    kept = iota(pages.tables.shape[1])[None] >= first[:, None]
    return _with_rows(pages, jnp.where(kept, pages.tables, -1), pages.lengths)


def _with_rows(pages: Pages, tables: jax.Array, lengths: jax.Array) -> Pages:
    """Counts the holders anew, so that they cannot drift from the tables."""
    entries = tables.ravel()
    # An empty entry adds 0 to some block. `checkify.index_checks` would report an index that is
    # out of range, and one index for them all would make the GPU's atomic adds queue up.
    blocks = jnp.where(entries >= 0, entries, iota(len(entries)) % len(pages.holders))
    holders = jnp.zeros_like(pages.holders).at[blocks].add((entries >= 0).astype(jnp.int32))
    return Pages(tables, lengths, holders, pages.block_size)
