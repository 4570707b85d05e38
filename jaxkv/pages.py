"""A block allocator inside `jit`, for loops that never return to Python.

`Pages` holds each sequence's block table and length. Every call is pure, with fixed shapes, so it
can be the carry of `while_loop` or `scan` beside the cache. A decode step is:

    state, cache, granted = pages.extend(state, cache, counts)
    positions = jnp.where(granted & (counts > 0), state.lengths - 1, -1)
    slots = jaxkv.slots_for(state.tables, positions[:, None], state.block_size)
    cache = jaxkv.store(cache, slots, key, value)
    out = jaxkv.attend(query, cache, state.tables, state.lengths)
"""

from jaxkv._pages.extend import extend
from jaxkv._pages.rows import drop_before, fork, truncate
from jaxkv._pages.state import Pages, create

__all__ = ["Pages", "create", "drop_before", "extend", "fork", "truncate"]
