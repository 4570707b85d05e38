"""The primitives that copy bytes: between caches, and between caches and dense rows.

Rows have one array for each of a slice's moving views, `[n, layers, tokens, H, width]`, or
`[n, H, width]` for single tokens of one layer. Rows that are `staged` only pass from a gather to a
scatter, so those of padding are never written or read. `background` starts the copy on a side
stream; its buffers must then reach a `join`.
"""

from typing import Any, NamedTuple

import jax

from jaxkv._cache import view
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._cache.view import View
from jaxkv._moves import plan as move
from jaxkv._xla.call import Call
from jaxkv._xla.primitive import Operation, read_by_row

Ids = Buffer
OneLayer = Buffer | None


class CacheSlice(NamedTuple):
    """Some layers and heads of one cache in a list."""

    member: int = 0
    layer: int = 0
    layers: int = 0  # 0 for the one that the call's layer operand picks
    head: int = 0
    heads: int = 0  # 0 for all


def views(caches: list[Cache], slices: tuple[CacheSlice, ...]) -> list[View]:
    return [
        x._replace(
            base=x.base + part.layer * x.layer.stride + part.head * x.head.stride,
            layer=x.layer._replace(size=part.layers or x.layer.size),
            head=x.head._replace(size=part.heads or x.head.size),
        )
        for part in slices
        for x in view.moving(caches[part.member])
    ]


def _call(plan: move.Move, results: Any, background: bool = False) -> Call:
    return Call("fork" if background else "move", plan, results, ordered=background)


@read_by_row
def gather(
    caches: list[Cache],
    ids: Ids,
    layer: OneLayer,
    *,
    slices: tuple[CacheSlice, ...] = (CacheSlice(),),
    blocks: bool = False,
    staged: bool = False,
    background: bool = False,
) -> Call:
    """Rows of the blocks or tokens at `ids`; zeros where there is none, unless `staged`."""

    def rows_of(x: View) -> Buffer:
        tokens = view.size_of(x.token) if blocks and x.token[0].stride else 1
        middle = (1 if layer else x.layer.size, tokens)
        shape = (*ids.shape, *(middle if middle != (1, 1) else ()), x.head.size, x.width)
        return Buffer(shape, x.dtype, by_head=True)

    pairs = [(x, view.dense(rows_of(x))) for x in views(caches, slices)]
    selections = move.select(ids, layer), move.select()
    plan = move.move(pairs, ids.shape[0], *selections, blocks=blocks, fill=not staged)
    return _call(plan, [rows.buffer for _, rows in pairs], background)


@Operation
def gather_into(
    caches: list[Cache],
    ids: Ids,
    layer: OneLayer,
    rows: list[Buffer],
    *,
    slices: tuple[CacheSlice, ...],
    blocks: bool,
    background: bool = False,
) -> Call:
    """As `gather`, in place: a row keeps its bytes where there is no block or token for it."""
    pairs = list(zip(views(caches, slices), map(view.dense, rows), strict=True))
    plan = move.move(pairs, ids.shape[0], move.select(ids, layer), move.select(), blocks=blocks)
    return _call(plan, rows, background)


@Operation
def scatter(
    caches: list[Cache],
    ids: Ids,
    layer: OneLayer,
    rows: list[Buffer],
    *,
    slices: tuple[CacheSlice, ...] = (CacheSlice(),),
    blocks: bool = False,
    staged: bool = False,
    background: bool = False,
) -> Call:
    """Writes what `gather` gives."""
    pairs = list(zip(map(view.dense, rows), views(caches, slices), strict=True))
    selections = move.select(), move.select(ids, layer)
    plan = move.move(pairs, ids.shape[0], *selections, blocks=blocks, staged=staged)
    return _call(plan, caches, background)


@Operation
def transfer(
    sources: list[Cache] | None,
    targets: list[Cache],
    src: tuple[Ids, OneLayer],
    dst: tuple[Ids, OneLayer],
    *,
    slices: tuple[tuple[CacheSlice, ...], tuple[CacheSlice, ...]],
    blocks: bool,
) -> Call:
    """One pass from cache to cache. Without `sources`, it reads the targets."""
    pairs = list(zip(views(sources or targets, slices[0]), views(targets, slices[1]), strict=True))
    plan = move.move(pairs, src[0].shape[0], move.select(*src), move.select(*dst), blocks=blocks)
    return _call(plan, targets)


@Operation
def clear(caches: list[Cache], blocks: Ids) -> Call:
    return _call(move.clear([x for cache in caches for x in view.moving(cache)], blocks), caches)


@Operation
def join(written: Any, kept: Any) -> Call:
    """Waits for every background move on the device, and gives what they have `written`.

    Until then, XLA may reuse the buffer of no operand.
    """
    return Call("join", jax.tree.leaves((written, kept)), written, ordered=True)


@Operation
def pin(array: Buffer) -> Call:
    """`array` in one buffer for all its users, where XLA might compute or gather one for each.

    A fork's indices need this, as the join keeps alive only the buffer that it is given.
    """
    return Call("pin", [array], array, ordered=True)
