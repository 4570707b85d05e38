"""Plans a move: merges contiguous axes, and picks each region's word and thread order."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.view import Address, Axis, Digit, View, alignment, merge


class Strides(NamedTuple):
    layer: Digit
    row: Axis
    word: Axis
    grain_stride: int


class Pair(NamedTuple):
    source: Address
    target: Address


class Region(NamedTuple):
    """`Region` in cc/moves/params.h."""

    word: int
    grain: int
    span: int
    source: Strides
    target: Strides
    pairs: tuple[Pair, ...] = ()


class Selection(NamedTuple):
    rows: Buffer | None
    layers: Buffer | None


class Move(NamedTuple):
    """`Move` in cc/moves/params.h."""

    rows: int
    source: Selection
    target: Selection
    fill: bool
    staged: bool
    from_host: bool
    to_host: bool
    regions: list[Region]


class _Step(NamedTuple):
    """One digit of a row, with its stride in the source and in the target."""

    size: int
    strides: tuple[int, int]


def select(rows: Buffer | None = None, layer: Buffer | None = None) -> Selection:
    """Without `rows`, row i is block or slot i. Without `layer`, it is the view's first."""
    return Selection(rows, layer)


def move(
    pairs: list[tuple[View, View]],
    rows: int,
    source: Selection,
    target: Selection,
    *,
    blocks: bool,
    fill: bool = False,
    staged: bool = False,
) -> Move:
    """Moves `rows` blocks or tokens between each pair of views.

    A row spans all the views' layers, unless a selection picks one at run time.
    """
    from_host, to_host = (any(x.buffer.host for x in side) for side in zip(*pairs))
    all_layers = not (source.layers or target.layers)
    planned = regions(pairs, blocks, all_layers)
    return Move(rows, source, target, fill, staged, from_host, to_host, planned)


def clear(views: list[View], blocks: Buffer) -> Move:
    """A move whose source has no layers, so that every row is filled with zeros."""
    plan = move([(x, x) for x in views], blocks.shape[0], select(), select(blocks), blocks=True)
    empty = [x._replace(source=x.source._replace(layer=Digit(0))) for x in plan.regions]
    return plan._replace(fill=True, regions=empty)


def regions(pairs: Iterable[tuple[View, View]], blocks: bool, all_layers: bool) -> list[Region]:
    """One for each geometry, with the addresses of all the pairs that share it."""
    grouped: dict[Region, list[Pair]] = {}
    for source, target in pairs:
        region = _region(source, target, blocks, all_layers)
        grouped.setdefault(region, []).append(Pair(source.address, target.address))
    return [region._replace(pairs=tuple(addresses)) for region, addresses in grouped.items()]


def _region(source: View, target: View, blocks: bool, all_layers: bool) -> Region:
    views = source, target
    rows = [merge((x.block,)) if blocks else x.slot for x in views]
    layers = [Digit() if all_layers else x.layer for x in views]
    inner = [
        (Digit(x.dtype.itemsize, 1), *x.column, x.head, *x.token * blocks, *(x.layer,) * all_layers)
        for x in views
    ]
    # Threads follow the host's order, as the link is slow for short runs; otherwise the target's.
    lead = 0 if source.buffer.host else 1
    steps = _in_order(_refine(*inner), lead)

    def aligned(side: int, steps: Iterable[_Step]) -> int:
        strides = (step.strides[side] for step in steps)
        return alignment(views[side].base, layers[side], *rows[side], *strides)

    run = steps.pop(0).size if steps and steps[0].strides == (1, 1) else 1
    word = grain = min(alignment(run), aligned(0, steps), aligned(1, steps))
    steps = _in_order([_Step(run // word, (word, word)), *steps], lead)
    grain_strides = grain, grain

    # Where the sides run along different axes, one of them can still move 16 bytes at once.
    link = source.buffer.host or target.buffer.host
    for wide in (lead, 1 - lead) if word <= 4 else ():
        along = next((x for x in steps if x.strides[wide] == word), None)
        rest = [x for x in steps if x is not along]
        if along and along.size * word % 16 == 0 and aligned(wide, rest) == 16:
            word, grain_strides, grains = 16, along.strides, 16 // word
            a, b = (stride * grains for stride in along.strides)
            steps = _in_order([_Step(along.size // grains, (a, b)), *rest], wide)
            if not link:  # Neighbouring threads then hold a square, which the kernel transposes.
                steps.sort(key=lambda x: x.strides[1 - wide] != grain)
            break

    # Where consecutive rows lie side by side, neighbouring threads take one word of each.
    span = 1
    for view, row in zip(views, rows):
        if steps and row and 0 < row[0].stride <= 16 and (view.buffer.host or not link):
            span = max(span, min(max(32 // row[0].stride, 8), row[0].size))
    sides = (
        Strides(layers[side], rows[side], tuple(Digit(x.size, x.strides[side]) for x in steps), g)
        for side, g in enumerate(grain_strides)
    )
    return Region(word, grain, 1 << span.bit_length() - 1, next(sides), next(sides))


def _refine(source: Axis, target: Axis) -> Iterator[_Step]:
    """Splits two spellings of one index into common digits, without those of stride 0."""
    a, b = ([x for x in reversed(axis) if x.size > 1 and x.stride] for axis in (source, target))
    while a or b:
        size = min(a[-1].size, b[-1].size)
        yield _Step(size, (a[-1].stride, b[-1].stride))
        for digits in (a, b):
            digit = digits.pop()
            if digit.size > size:
                digits.append(Digit(digit.size // size, digit.stride * size))


def _in_order(steps: Iterable[_Step], side: int) -> list[_Step]:
    """Sorted by one side's strides, and merged where both sides are contiguous."""
    merged: list[_Step] = []
    for step in sorted((x for x in steps if x.size > 1), key=lambda x: x.strides[side]):
        if merged and step.strides == tuple(merged[-1].size * x for x in merged[-1].strides):
            merged[-1] = _Step(merged[-1].size * step.size, merged[-1].strides)
        else:
            merged.append(step)
    return merged
