"""Clearing, copying and transferring blocks and tokens.

Each call takes a list of caches wherever it takes a cache, and then returns a list. An index that
is negative or too large is skipped. Sources may repeat; destinations must not.
"""

from typing import Any

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices
from jaxkv._moves import execute, primitives, within
from jaxkv._moves.transfer import Caches, Layers, Side, Target, prepare
from jaxkv._xla import checks


def zero_blocks(cache: Target, blocks: Indices) -> Target:
    """Clears those blocks and their per-token or per-block scales, in all layers."""
    side, blocks = Side("cache", cache), arguments.indices("blocks", blocks).ravel()
    checks.below(blocks, name="blocks", limit=min(x.num_blocks for x in side.members))
    for slices in execute.batches(execute.alike_members(side.members if blocks.size else ())):
        side.put(slices, primitives.clear(side.take(slices)[0], blocks))
    return side.result()


def copy_blocks(
    cache: Target, src_blocks: Indices, dst_blocks: Indices, *, disjoint: bool = False
) -> Target:
    """Copies blocks within a cache, in all layers, as if every source were read before any write.

    Args:
        disjoint: Your promise that no destination is also a source. It saves the scratch, and
            the search for such pairs.
    """
    return _copy(cache, src_blocks, dst_blocks, True, disjoint)


def copy_tokens(
    cache: Target, src_slots: Indices, dst_slots: Indices, *, disjoint: bool = False
) -> Target:
    """As `copy_blocks`, for single tokens. Not for per-block formats."""
    return _copy(cache, src_slots, dst_slots, False, disjoint)


def transfer_blocks(
    source: Caches,
    target: Target,
    src_blocks: Indices,
    dst_blocks: Indices,
    *,
    layer: Layers = None,
) -> Target:
    """Copies blocks from one cache to another of the same format, and returns the target.

    Either may be in device or pinned host memory. Pool sizes and layouts may differ.

    Args:
        layer: One layer, or `(from, to)`. By default, all.
    """
    sides = Side("source", source), Side("target", target)
    return execute.run(prepare(*sides, src_blocks, dst_blocks, blocks=True, layer=layer))


def transfer_tokens(
    source: Caches, target: Target, src_slots: Indices, dst_slots: Indices, *, layer: Layers = None
) -> Target:
    """As `transfer_blocks`, for single tokens. Block sizes may differ too."""
    sides = Side("source", source), Side("target", target)
    return execute.run(prepare(*sides, src_slots, dst_slots, blocks=False, layer=layer))


def _copy(cache: Any, src: Indices, dst: Indices, blocks: bool, disjoint: bool) -> Any:
    side = Side("cache", cache)
    copy = prepare(side, side, src, dst, blocks=blocks)
    if not disjoint:
        return within.copy(copy)
    checks.disjoint(copy.src, copy.dst)
    return execute.run(copy, disjoint=True)
