"""Turns a checked move into calls: in one pass, or through dense rows on the device."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._cache.cache import Cache, on_host
from jaxkv._moves import primitives as _copying
from jaxkv._moves.transfer import Link, Route, Trip
from jaxkv._xla.sharding import ByHead

STAGE_BYTES = 16 << 20
"""Of rows staged at once, unless one layer needs more. They can stay in the GPU's L2 cache."""


def call_key(cache: Cache) -> tuple[Any, ...]:
    """What the caches on one side of a call share: XLA needs one memory, a mesh one head count."""
    return on_host(cache.arrays[0]), cache.spec.num_heads


def calls(trip: Trip) -> Iterator[Route]:
    """The trip's routes, split into what single calls can move."""
    for route in trip.routes:
        groups: dict[Any, list[Link]] = {}
        for link in route.links:
            source, target = ends(trip, link)
            key = call_key(source), call_key(target), trip.limit(source)
            groups.setdefault(key, []).append(link)
        yield from (route._replace(links=links) for links in groups.values())


def run(trip: Trip, disjoint: bool = False) -> Any:
    """The new target. Every source is read before any write, unless they are `disjoint`."""
    within = trip.source is trip.target
    for route in list(calls(trip)):
        shared = any(a.arrays[0] is b.arrays[0] for a, b in (ends(trip, x) for x in route.links))
        if disjoint or not shared:
            _in_one_pass(trip, route, within)
            continue
        stages = list(_stages(trip, route)) if within else [route]
        for stage in stages:
            if len(stages) > 1 and trip.target.is_list:  # One stage's scratch serves them all.
                trip.target.members = jax.lax.optimization_barrier(trip.target.members)
            write(trip, stage, read(trip, stage), destinations(trip, stage))
    return trip.target.result()


def read(trip: Trip, route: Route, **options: bool) -> list[jax.Array]:
    caches, pieces = trip.source.take(route.pieces(0))
    layer = route.layers[0]
    return _copying.gather(caches, trip.src, layer, pieces=pieces, blocks=trip.blocks, **options)


def write(trip: Trip, route: Route, rows: list[jax.Array], dst: jax.Array, **options: bool) -> None:
    caches, pieces = trip.target.take(route.pieces(1))
    operands = caches, dst, route.layers[1], ByHead(rows)
    caches = _copying.scatter(*operands, pieces=pieces, blocks=trip.blocks, **options)
    trip.target.put(route.pieces(1), caches)


def destinations(trip: Trip, route: Route) -> jax.Array:
    """The trip's, with -1 where `read` finds no source."""
    source, layer = ends(trip, route.links[0])[0], route.layers[0]
    found = (trip.src >= 0) & (trip.src < trip.limit(source))
    if layer is not None:
        found &= (layer >= 0) & (layer < (source.spec.num_layers or 1))
    return jnp.where(found, trip.dst, -1)


def ends(trip: Trip, link: Link) -> tuple[Cache, Cache]:
    return trip.source.members[link[0].member], trip.target.members[link[1].member]


def _in_one_pass(trip: Trip, route: Route, within: bool) -> None:
    sources, read_pieces = trip.source.take(route.pieces(0))
    targets, pieces = trip.target.take(route.pieces(1))
    src, dst = zip((trip.src, trip.dst), route.layers)
    operands = None if within else sources, targets, src, dst
    targets = _copying.transfer(*operands, pieces=(read_pieces, pieces), blocks=trip.blocks)
    trip.target.put(route.pieces(1), targets)


def _stages(trip: Trip, route: Route) -> Iterator[Route]:
    """A copy within caches, a few layers at a time."""
    links: list[Link] = []
    room = STAGE_BYTES
    for piece, _ in route.links:
        spec = trip.source.members[piece.member].spec
        share = spec.bytes_per_block * trip.src.size // piece.layers
        share = max(share // (1 if trip.blocks else spec.block_size), 1)
        done = 0
        while done < piece.layers:
            if links and room < share:
                yield Route(links)
                links, room = [], STAGE_BYTES
            part = piece._replace(
                layer=done, layers=min(piece.layers - done, max(room // share, 1))
            )
            links.append((part, part))
            done, room = done + part.layers, room - part.layers * share
    yield Route(links)
