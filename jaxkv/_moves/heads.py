"""Blocks split by heads among tensor-parallel ranks, and put together again."""

from collections.abc import Sequence
from typing import Any

from jaxkv._cache.arguments import Indices
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._moves import execute
from jaxkv._moves.transfer import (
    Group,
    LayerPair,
    Layers,
    Side,
    checked,
    match_layers,
    why_incompatible,
)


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
    sides: tuple[Side, Side], full: int, src: Indices, dst: Indices, layer: Layers
) -> Any:
    """`sides[full]` has all the heads, and the other side is the ranks."""
    heads, ranks = sides[full].members[0].spec.num_heads, len(sides[1 - full].members)
    if heads % ranks and ranks % heads:
        raise ValueError(
            f"the number of {sides[1 - full].name} must divide the {heads} heads or be a "
            f"multiple of it, got {ranks}"
        )
    used = range(0, ranks, max(ranks // heads, 1) if full else 1)
    each, counts = max(heads // ranks, 1), [x.spec.num_heads for x in sides[1 - full].members]
    if any(counts[rank] != each for rank in used):
        raise ValueError(
            f"{sides[1 - full].name} must each have num_heads={each} to share the {heads} heads "
            f"of {sides[full].name}, got {counts}"
        )
    source, target = (Side(x.name, x.members[0]) for x in sides)
    (group,) = match_layers(source, target, layer)
    (first,) = group.pairs()
    pairs: list[LayerPair] = []
    for rank in used:
        share = first[full]._replace(head=rank * heads // ranks, heads=each)
        share = share if ranks > 1 else first[full]
        own = first[1 - full]._replace(member=rank)
        pairs.append((own, share) if full else (share, own))
        if problem := why_incompatible(*sides, pairs[-1], blocks=True):
            raise ValueError(problem)
    return execute.run(checked(*sides, src, dst, True, [Group.of(pairs, group.layers)]))
