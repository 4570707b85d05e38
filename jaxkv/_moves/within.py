"""Copies within a cache, whose destinations may also be sources.

Only a pair that overwrites a source has to go through scratch. The others go first, in one pass:
they change no source.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._cache.cache import Cache, on_host
from jaxkv._moves import execute
from jaxkv._moves.primitives import CacheSlice
from jaxkv._moves.transfer import Access, Group, Side, Transfer
from jaxkv._xla import checks
from jaxkv._xla.barrier import barrier
from jaxkv._xla.branch import update_if
from jaxkv._xla.sharding import replicated

MAX_MARKS = 1 << 22
"""Sources are marked in a table of at most this size. Ids that share an entry may be staged too."""


def copy(transfer: Transfer) -> Any:
    """The new cache, as if every source were read before any write."""
    side = transfer.target
    groups = execute.split_into_calls(transfer)
    stages = [stage for group in groups for stage in _stages(transfer, group)]
    staged = sum(_layer_bytes(transfer, x) * x.layers for stage in stages for x in stage)
    # Rows that stay in L2 cost less than the search. Outside `jit`, every call copies the cache.
    if staged <= execute.STAGE_BYTES or not checks.tracing():
        _in_stages(transfer, stages)
        return side.result()
    src, dst = replicated(transfer.src), replicated(transfer.dst)
    dst = jnp.where(src == dst, -1, dst)
    search = functools.partial(_overwrites_a_source, limit=max(map(transfer.limit, side.members)))
    # `checkify` fails on a batched search.
    late = jax.custom_batching.sequential_vmap(search)(src, dst)
    execute.run(transfer._replace(src=src, dst=jnp.where(late, -1, dst)), disjoint=True)

    def rest(caches: list[Cache]) -> list[Cache]:
        inner = Side(side.name, caches)
        _in_stages(
            Transfer(inner, inner, jnp.where(late, src, -1), dst, transfer.blocks, []), stages
        )
        return inner.members

    # A few launches with nothing to do take less time than a `cond`. Beside the link, so do many.
    if len(stages) <= 2 or any(on_host(x.arrays[0]) for x in side.members):
        side.members = rest(side.members)
    else:
        side.members = update_if(late.any(), rest, side.members)
    return side.result()


def _overwrites_a_source(src: jax.Array, dst: jax.Array, limit: int) -> jax.Array:
    size = min(limit, MAX_MARKS)
    live = (src >= 0) & (dst >= 0)
    # XLA scatters bytes by updating whole 4-byte words, so the last word must be filled too.
    marks = jnp.zeros(size // 4 * 4 + 4, bool).at[jnp.where(live, src % size, size)].set(True)
    return live & marks[dst % size]


def _in_stages(transfer: Transfer, stages: list[list[CacheSlice]]) -> None:
    side = transfer.target
    for at, slices in enumerate(stages):
        if at and len(side.members) > 1:  # A stage waits for the last, so they can share scratch.
            both = stages[at - 1] + slices
            side.put(both, barrier(*side.take(both)[0]))
        stage = Group([Access(slices)], [Access(slices)])
        rows = execute.read(transfer, stage)
        execute.write(transfer, stage, rows, execute.destinations(transfer, stage))


def _stages(transfer: Transfer, group: Group) -> Iterator[list[CacheSlice]]:
    """The group's slices, in runs of layers whose rows fit `STAGE_BYTES`."""
    slices: list[CacheSlice] = []
    room = execute.STAGE_BYTES
    for part in group.reads[0].slices:
        layer_bytes, done = _layer_bytes(transfer, part), 0
        while done < part.layers:
            if slices and room < layer_bytes:
                yield slices
                slices, room = [], execute.STAGE_BYTES
            count = min(part.layers - done, max(room // layer_bytes, 1))
            slices.append(part._replace(layer=done, layers=count))
            done, room = done + count, room - count * layer_bytes
    yield slices


def _layer_bytes(transfer: Transfer, part: CacheSlice) -> int:
    """Of the rows of one layer."""
    spec = transfer.source.members[part.member].spec
    of_blocks = spec.bytes_per_block * transfer.src.size // (spec.num_layers or 1)
    return max(of_blocks // (1 if transfer.blocks else spec.block_size), 1)
