"""Turns a checked move into calls: in one pass, or through dense rows on the device."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._cache.cache import Cache, on_host
from jaxkv._moves import primitives
from jaxkv._moves.transfer import Launch, LayerPair, Transfer
from jaxkv._xla.sharding import ByHead

STAGE_BYTES = 16 << 20
"""Of rows staged at once, unless one layer needs more. They can stay in the GPU's L2 cache."""


def call_key(cache: Cache) -> tuple[Any, ...]:
    """What the caches on one side of a call share: XLA needs one memory, a mesh one head count."""
    return on_host(cache.arrays[0]), cache.spec.num_heads


def calls(transfer: Transfer) -> Iterator[Launch]:
    """The transfer's launches, split into what single calls can move."""
    for launch in transfer.launches:
        groups: dict[Any, list[LayerPair]] = {}
        for pair in launch.pairs:
            source, target = caches_of(transfer, pair)
            key = call_key(source), call_key(target), transfer.limit(source)
            groups.setdefault(key, []).append(pair)
        yield from (launch._replace(pairs=pairs) for pairs in groups.values())


def run(transfer: Transfer, disjoint: bool = False) -> Any:
    """The new target. Every source is read before any write, unless they are `disjoint`."""
    within = transfer.source is transfer.target
    for launch in list(calls(transfer)):
        shared = any(
            a.arrays[0] is b.arrays[0] for a, b in (caches_of(transfer, x) for x in launch.pairs)
        )
        if disjoint or not shared:
            _in_one_pass(transfer, launch, within)
            continue
        stages = list(_stages(transfer, launch)) if within else [launch]
        for stage in stages:
            if len(stages) > 1 and transfer.target.is_list:  # One stage's scratch serves them all.
                transfer.target.members = jax.lax.optimization_barrier(transfer.target.members)
            write(transfer, stage, read(transfer, stage), destinations(transfer, stage))
    return transfer.target.result()


def read(transfer: Transfer, launch: Launch, **options: bool) -> list[jax.Array]:
    caches, slices = transfer.source.take(launch.slices(0))
    layer = launch.layers[0]
    return primitives.gather(
        caches, transfer.src, layer, slices=slices, blocks=transfer.blocks, **options
    )


def write(
    transfer: Transfer, launch: Launch, rows: list[jax.Array], dst: jax.Array, **options: bool
) -> None:
    caches, slices = transfer.target.take(launch.slices(1))
    operands = caches, dst, launch.layers[1], ByHead(rows)
    caches = primitives.scatter(*operands, slices=slices, blocks=transfer.blocks, **options)
    transfer.target.put(launch.slices(1), caches)


def destinations(transfer: Transfer, launch: Launch) -> jax.Array:
    """The transfer's, with -1 where `read` finds no source."""
    source, layer = caches_of(transfer, launch.pairs[0])[0], launch.layers[0]
    found = (transfer.src >= 0) & (transfer.src < transfer.limit(source))
    if layer is not None:
        found &= (layer >= 0) & (layer < (source.spec.num_layers or 1))
    return jnp.where(found, transfer.dst, -1)


def caches_of(transfer: Transfer, pair: LayerPair) -> tuple[Cache, Cache]:
    return transfer.source.members[pair[0].member], transfer.target.members[pair[1].member]


def _in_one_pass(transfer: Transfer, launch: Launch, within: bool) -> None:
    sources, source_slices = transfer.source.take(launch.slices(0))
    targets, slices = transfer.target.take(launch.slices(1))
    src, dst = zip((transfer.src, transfer.dst), launch.layers)
    operands = None if within else sources, targets, src, dst
    targets = primitives.transfer(*operands, slices=(source_slices, slices), blocks=transfer.blocks)
    transfer.target.put(launch.slices(1), targets)


def _stages(transfer: Transfer, launch: Launch) -> Iterator[Launch]:
    """A copy within caches, a few layers at a time."""
    pairs: list[LayerPair] = []
    room = STAGE_BYTES
    for part, _ in launch.pairs:
        spec = transfer.source.members[part.member].spec
        share = spec.bytes_per_block * transfer.src.size // part.layers
        share = max(share // (1 if transfer.blocks else spec.block_size), 1)
        done = 0
        while done < part.layers:
            if pairs and room < share:
                yield Launch(pairs)
                pairs, room = [], STAGE_BYTES
            count = min(part.layers - done, max(room // share, 1))
            pairs.append((part._replace(layer=done, layers=count),) * 2)
            done, room = done + count, room - count * share
    yield Launch(pairs)
