"""Arrays whose shape is the layout's with neighbouring axes merged or split.

Their bytes lie as the layout's do, so views and kernels never see the shape. It matters only for
the counts of layers, blocks and heads, which `shard_map` and `scan` change by cutting an axis. A
cut divides whatever is outermost in that axis.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from jaxkv import layouts
from jaxkv._cache.spec import ArraySpec, CacheSpec

Shape = tuple[int, ...]

_COUNTS = {"L": "layers", "P": "blocks", "H": "heads"}


class Extent(NamedTuple):
    """An axis of `factor` times the count "L", "P" or "H", or of just `factor` if `of` is ""."""

    of: str
    factor: Fraction


Forms = tuple[tuple[Extent, ...], ...]
"""The axes of each array, in terms that hold for any shard of it."""

_LAYERS = Extent("L", Fraction(1))


def describe(spec: CacheSpec, shapes: Sequence[Shape]) -> tuple[CacheSpec, Forms]:
    """What `read` takes: `spec` without the counts that shapes give, and the arrays' forms.

    There are no forms if the shapes are the layout's own.
    """
    num_blocks = max(math.prod(shapes[0]) // math.prod(spec._arrays(1)[0].shape), 1)
    arrays = spec._arrays(num_blocks)
    if [x.shape for x in arrays] == list(shapes):
        return spec, ()
    for at, shape in enumerate(shapes):
        _check(spec, num_blocks, at, shape)
    leaders = list(map(_leaders, arrays, shapes))
    counts = {x: arrays[0].sizes[x] for x in _COUNTS if all(x in names for names in leaders)}
    forms = tuple(
        tuple(Extent(x * (x in counts), Fraction(n, counts.get(x, 1))) for x, n in zip(*axes))
        for axes in zip(leaders, shapes)
    )
    layers = 1 if "L" in counts else spec.num_layers
    if _layers_first(spec) and all(form[0] == _LAYERS for form in forms):
        layers, forms = None, tuple(form[1:] for form in forms)  # So `scan` can slice them off.
    heads = 1 if "H" in counts else spec.num_heads
    return dataclasses.replace(spec, num_layers=layers, num_heads=heads), forms


def read(spec: CacheSpec, forms: Forms, shape: Shape) -> tuple[CacheSpec, int, list[ArraySpec]]:
    """The spec, the number of blocks and the arrays of a cache whose first array has `shape`."""
    if _layers_first(spec) and not spec.num_layers and len(shape) > len(forms[0]):
        forms = tuple((_LAYERS, *form) for form in forms)
    if len(shape) != len(forms[0]):
        raise ValueError(
            f"this cache's first array must have {len(forms[0])} axes, got shape {shape}; use "
            "jax.vmap for a batch of caches, and give layers an axis of their own to scan over them"
        )
    counts = {}
    for at, (x, size) in enumerate(zip(forms[0], shape)):
        if not x.of and size != x.factor:
            raise ValueError(
                f"axis {at} of an array of shape {shape} must keep its size of {x.factor}; split "
                "only an axis that starts with the heads or blocks, as jaxkv.partition_specs does"
            )
        if x.of:
            counts[x.of], rest = divmod(size, x.factor)
            if rest:
                raise ValueError(
                    f"axis {at} of an array of shape {shape} holds {size / x.factor} "
                    f"{_COUNTS[x.of]}; split it into whole {_COUNTS[x.of]}, or not at all"
                )
    layers, heads = counts.get("L", spec.num_layers), counts.get("H", spec.num_heads)
    spec = dataclasses.replace(spec, num_layers=layers, num_heads=heads)
    arrays = []
    for form in forms:
        names = [x.of or f"axis {at}" for at, x in enumerate(form)]
        sizes = (math.ceil(x.factor * counts.get(x.of, 1)) for x in form)
        arrays.append(ArraySpec(tuple(zip(names)), dict(zip(names, sizes)), spec._dtype))
    return spec, math.prod(arrays[0].shape) // math.prod(spec._arrays(1)[0].shape), arrays


def _layers_first(spec: CacheSpec) -> bool:
    return spec.layout._arrays[0][0] == "L"


def _cuts(sizes: Iterable[int]) -> list[int]:
    """Into how many pieces the axes before each one cut an array, and then all of them."""
    return list(itertools.accumulate(sizes, operator.mul, initial=1))


def _factor_cuts(array: ArraySpec) -> dict[str, int]:
    names = [name for axis in array.axes for name in axis]
    return dict(zip([*names, "end"], _cuts(array.sizes[name] for name in names)))


def _leaders(array: ArraySpec, shape: Shape) -> list[str]:
    """For each axis of `shape`, the count that is outermost in it, or ""."""
    starts, cuts, names = _factor_cuts(array), _cuts(shape), [""] * len(shape)
    # A count of 1 starts where its neighbour does, so it takes an axis that is left over.
    for name in sorted((x for x in starts if x in _COUNTS), key=lambda x: array.sizes[x] == 1):
        for at, size in enumerate(shape):
            if cuts[at] == starts[name] and not names[at] and size >= min(array.sizes[name], 2):
                names[at] = name
                break
    return names


def _check(spec: CacheSpec, num_blocks: int, at: int, shape: Shape) -> None:
    """Refuses the wrong size, and the right size in a shape that points to a mistaken spec."""
    array, cuts = spec._arrays(num_blocks)[at], _cuts(shape)
    starts = _factor_cuts(array)
    whole, blocks = set(starts.values()), (starts["P"], starts["P"] * num_blocks)
    if spec._format.page and array.shape[-1] % spec.block_size == 0:
        whole.add(blocks[1] * spec.block_size)  # A packed page may come as rows.
    if not (whole >= set(cuts) or set(cuts) >= set(_cuts(array.shape))):
        for layout in (getattr(layouts, name) for name in layouts.__all__):
            if len(layout._arrays) == len(spec.layout._arrays):
                other = spec._array(layout._arrays[at], num_blocks, spec._columns[at], spec._dtype)
                if other.shape == shape:
                    raise ValueError(
                        f"arrays[{at}] has shape {shape}, which is {layout}'s {other.names} and "
                        f"not {spec.layout}'s {array.names}; use layout=layouts.{layout}, or if "
                        f"the bytes lie as {spec.layout}'s do, reshape it to {array.shape}"
                    )
    merged = (x for x in itertools.pairwise(cuts) if any(x[0] < edge < x[1] for edge in blocks))
    if cuts[-1] != starts["end"] or not all(map(whole.issuperset, merged)):
        sizes = ("P" if x == ("P",) and not at else n for x, n in zip(array.axes, array.shape))
        block = math.prod(array.shape) // num_blocks // (spec.num_layers or 1)
        padded = f", or [{'L, ' * bool(spec.num_layers)}P, n] with n of at least {block}"
        pairs = spec._columns != spec._widths and not spec._format.page
        raise ValueError(
            f"arrays[{at}] must be {array.names} = [{', '.join(map(str, sizes))}], or that with "
            "neighbouring axes merged or split (P merges only with whole axes)"
            f"{padded * (spec.layout == layouts.NHD)}; got shape {shape}. "
            f"{'D counts bytes, of two codes each. ' * pairs}Reshape it, or correct {spec}"
        )
