"""`extend`: grants blocks, then clears and copies them in the cache."""

import jax

from jaxkv._cache.arguments import Indices
from jaxkv._moves.transfer import Side, Target
from jaxkv._pages.grant import grant
from jaxkv._pages.state import Pages, expect_pages, per_row
from jaxkv._pages.update import update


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
    side.members = update(side.members, plan, min(len(pages.holders), pages.tables.size))
    return plan.pages, side.result(), plan.granted
