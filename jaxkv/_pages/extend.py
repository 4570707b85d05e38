"""`extend`: grants blocks, then clears and copies them in the cache."""

import jax
import jax.numpy as jnp

from jaxkv._cache.arguments import Indices
from jaxkv._cache.cache import Cache
from jaxkv._moves.copies import copy_blocks, zero_blocks
from jaxkv._moves.transfer import Side, Target
from jaxkv._pages.grant import grant
from jaxkv._pages.state import Pages, blocks_for, expect_pages, iota, per_row

_CLEAR_BATCH = 256
"""Blocks that one launch clears."""


def extend(pages: Pages, cache: Target, counts: Indices) -> tuple[Pages, Target, jax.Array]:
    """Gives row b room for `counts[b]` more tokens, and returns `(pages, cache, granted)`.

    A row grows by its whole count, or `granted[b]` is False and it stays as it was. It is refused
    if it would outgrow its table, or grow into a block that was dropped. The others are served in
    order, and after the first that finds too few blocks, only those that need none.

    A partly filled block that others hold is copied before a row grows into it. If all its holders
    grow, the last keeps it. New blocks are cleared in a cache with per-block scales.

    Args:
        cache: A cache or a list of them, each with as many blocks as `pages`, of any size.
        counts: `[B]`. A count of 0 or less is granted, and does nothing.
    """
    pages, side = expect_pages(pages), Side("cache", cache)
    for member in side.members:
        if member.num_blocks != len(pages.holders):
            raise ValueError(
                f"cache must have the {len(pages.holders)} blocks of pages, got "
                f"{member.num_blocks}; give allocate and pages.create the same num_blocks"
            )
    plan = grant(pages, per_row(pages, "counts", counts))

    # A per-block scale only grows, so a recycled block must forget its last holder's.
    if scaled := {at: x for at, x in enumerate(side.members) if x.spec._per == "block"}:
        for at, member in zip(scaled, _clear([*scaled.values()], plan.new_blocks, plan.num_new)):
            side.members[at] = member
    cache = copy_blocks(side.result(), plan.src_blocks, plan.dst_blocks, disjoint=True)
    return plan.pages, cache, plan.granted


@jax.jit
def _clear(caches: list[Cache], blocks: jax.Array, count: jax.Array) -> list[Cache]:
    """Clears the first `count` blocks, in batches: a launch pays for padding too."""
    size = min(len(blocks), _CLEAR_BATCH)

    def clear_batch(batch: jax.Array, caches: list[Cache]) -> list[Cache]:
        places = batch * size + iota(size)
        live = places < count
        return zero_blocks(caches, jnp.where(live, blocks[jnp.where(live, places, 0)], -1))

    return jax.lax.fori_loop(jnp.int32(0), blocks_for(count, size), clear_batch, caches)
