"""Clears and copies the blocks of a grant.

A launch must look through its padding, and most calls have little to do, so the large launches are
behind a `cond`. XLA runs that inside a CUDA graph, whereas the host would read a loop's condition.
"""

import functools

import jax
import jax.numpy as jnp

from jaxkv._cache.cache import Cache
from jaxkv._moves.copies import copy_blocks, zero_blocks
from jaxkv._pages.grant import Grant
from jaxkv._pages.state import iota
from jaxkv._xla.branch import update_if

FIRST_SIZE, GROWTH = 32, 8
"""The blocks that every call clears, and the factor by which each further launch raises that."""

COND_BYTES = 32 << 20
"""A copy with this much padding takes no longer than a `cond`: about 10 us on an H100."""

Caches = list[Cache]


@functools.partial(jax.jit, static_argnums=2)
def update(caches: Caches, plan: Grant, most_new: int) -> Caches:
    # A per-block scale only grows, so a recycled block must forget its last holder's.
    scaled = [at for at, cache in enumerate(caches) if cache.spec._per == "block"]
    cleared = min(FIRST_SIZE, most_new) if scaled else most_new

    def clear(caches: Caches, start: int, stop: int) -> Caches:
        blocks = jnp.where(
            iota(stop - start) < plan.num_new - start, plan.new_blocks[start:stop], -1
        )
        members = dict(enumerate(caches))
        members.update(zip(scaled, zero_blocks([caches[at] for at in scaled], blocks)))
        return [*members.values()]

    def clear_from(caches: Caches, start: int) -> Caches:
        if start == most_new:
            return caches
        stop = min(start * GROWTH, most_new)
        return update_if(
            plan.num_new > start, lambda x: clear_from(clear(x, start, stop), stop), caches
        )

    def finish(caches: Caches) -> Caches:
        caches = clear_from(caches, cleared)
        return copy_blocks(caches, plan.src_blocks, plan.dst_blocks, disjoint=True)

    if scaled:
        caches = clear(caches, 0, cleared)
    copy_bytes = len(plan.src_blocks) * sum(x.spec.bytes_per_block for x in caches)
    if cleared == most_new and copy_bytes <= COND_BYTES:
        return finish(caches)
    highest = plan.src_blocks.max(keepdims=True)
    if len(scaled) < len(caches):  # Clears nothing, but types them as `finish` does in `shard_map`.
        caches = zero_blocks(caches, jnp.minimum(highest, -1))
    return update_if((highest[0] >= 0) | (plan.num_new > cleared), finish, caches)
