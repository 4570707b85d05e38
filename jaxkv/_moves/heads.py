"""Blocks split by heads among tensor-parallel ranks, and put together again."""

from collections.abc import Sequence
from typing import Any

from jaxkv._cache.arguments import Indices
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._moves import execute as _execute
from jaxkv._moves import transfer as _routes
from jaxkv._moves.transfer import Layers, Link, Route, Side


def scatter_heads(
    source: Cache,
    targets: Sequence[Cache],
    src_blocks: Indices,
    dst_blocks: Indices,
    *,
    layer: Layers = None,
) -> list[Cache]:
    """Transfers blocks to N caches, one for each rank, on the same device or its host.

    Rank r gets heads `[r*H/N, (r+1)*H/N)`; where N is a multiple of H, head `r // (N/H)`.
    """
    sides = Side("source", expect_cache("source", source)), _ranks("targets", targets)
    return _move_heads(sides, 0, src_blocks, dst_blocks, layer)


def gather_heads(
    sources: Sequence[Cache],
    target: Cache,
    src_blocks: Indices,
    dst_blocks: Indices,
    *,
    layer: Layers = None,
) -> Cache:
    """The inverse of `scatter_heads`. Of ranks that hold the same head, it reads the first."""
    sides = _ranks("sources", sources), Side("target", expect_cache("target", target))
    return _move_heads(sides, 1, src_blocks, dst_blocks, layer)


def _ranks(name: str, caches: Sequence[Cache]) -> Side:
    side = Side(name, caches)
    if not side.is_list:
        raise ValueError(f"{name} must be a list of caches, one for each rank, got {caches}")
    if len(set(depths := [member.spec.num_layers for member in side.members])) > 1:
        raise ValueError(f"{name} must all have the same num_layers, got {depths}")
    return side


def _move_heads(
    sides: tuple[Side, Side], whole: int, src: Indices, dst: Indices, layer: Layers
) -> Any:
    """`sides[whole]` has all the heads, and the other side is the ranks."""
    heads, ranks = sides[whole].members[0].spec.num_heads, len(sides[1 - whole].members)
    if heads % ranks and ranks % heads:
        raise ValueError(
            f"the number of {sides[1 - whole].name} must divide the {heads} heads or be a "
            f"multiple of it, got {ranks}"
        )
    used = range(0, ranks, max(ranks // heads, 1) if whole else 1)
    each, counts = max(heads // ranks, 1), [x.spec.num_heads for x in sides[1 - whole].members]
    if any(counts[rank] != each for rank in used):
        raise ValueError(
            f"{sides[1 - whole].name} must each have num_heads={each} to share the {heads} heads "
            f"of {sides[whole].name}, got {counts}"
        )
    source, target = (Side(x.name, x.members[0]) for x in sides)
    (route,) = _routes.routes(source, target, layer)
    (first,) = route.links
    links: list[Link] = []
    for rank in used:
        share = first[whole]._replace(head=rank * heads // ranks, heads=each)
        share = share if ranks > 1 else first[whole]
        own = first[1 - whole]._replace(member=rank)
        links.append((own, share) if whole else (share, own))
        if problem := _routes.misfit(*sides, links[-1], blocks=True):
            raise ValueError(problem)
    return _execute.run(_routes.checked(*sides, src, dst, True, [Route(links, route.layers)]))
