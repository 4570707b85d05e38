"""Matches the layers of a move's two sides, each a cache or a list of them, and checks the fit."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._moves.primitives import CacheSlice
from jaxkv._xla import checks

Caches = Cache | Sequence[Cache]
Target = TypeVar("Target", bound=Caches)
Layers = Layer | tuple[Layer, Layer] | None
LayerPair = tuple[CacheSlice, CacheSlice]


class Side:
    """A cache, or a list that counts as its members' layers laid end to end."""

    def __init__(self, name: str, given: Any) -> None:
        self.name, self.is_list = name, isinstance(given, list | tuple)
        self.members = [expect_cache(name, x) for x in (given if self.is_list else [given])]
        if not self.members:
            raise ValueError(f"{name} must hold at least one cache, got an empty list")
        self._type = tuple if isinstance(given, tuple) else list
        depths = (member.spec.num_layers or 1 for member in self.members)
        self.starts = list(itertools.accumulate(depths, initial=0))
        self.num_layers = self.starts[-1] if self.is_list else given.spec.num_layers

    def result(self) -> Any:
        """The members, in the form in which they came."""
        return self._type(self.members) if self.is_list else self.members[0]

    def take(self, slices: Sequence[CacheSlice]) -> tuple[list[Cache], tuple[CacheSlice, ...]]:
        """The members that `slices` name, and the slices renumbered to match."""
        places = {member: at for at, member in enumerate(_members(slices))}
        renumbered = tuple(part._replace(member=places[part.member]) for part in slices)
        return [self.members[member] for member in places], renumbered

    def put(self, slices: Sequence[CacheSlice], caches: Sequence[Cache]) -> None:
        """Replaces what `take` gave."""
        for member, cache in zip(_members(slices), caches, strict=True):
            self.members[member] = cache

    def candidates(self, layer: Layer | None) -> list[tuple[int, jax.Array | None]]:
        """Each member that may hold `layer`, and that layer's number there."""
        if self.num_layers is None:
            return [(0, None)]
        index: Any = arguments.layer(layer, self.num_layers)
        checks.below(index, name="layer", limit=self.num_layers)
        return [
            (member, index - start if start else index)
            for member, (start, end) in enumerate(itertools.pairwise(self.starts))
            if not arguments.is_static(layer) or start <= layer < end  # type: ignore[arg-type, operator]
        ]


class Launch(NamedTuple):
    """What one kernel call moves."""

    pairs: list[LayerPair]
    layers: tuple[jax.Array | None, jax.Array | None] = (None, None)

    def slices(self, side: int) -> list[CacheSlice]:
        return [pair[side] for pair in self.pairs]


class Transfer(NamedTuple):
    """A move of blocks or tokens, with its arguments checked."""

    source: Side
    target: Side
    src: jax.Array
    dst: jax.Array
    blocks: bool
    launches: list[Launch]

    def limit(self, cache: Cache) -> int:
        return cache.num_blocks if self.blocks else cache._num_slots


def prepare(
    source: Side, target: Side, src: Indices, dst: Indices, *, blocks: bool, layer: Layers = None
) -> Transfer:
    """The move between like layers of two sides."""
    found = match_layers(source, target, layer)
    for pair in (pair for launch in found for pair in launch.pairs):
        if problem := why_incompatible(source, target, pair, blocks):
            hint = ". A traced layer may pick these members; pass a static one, or only like caches"
            raise ValueError(problem + hint * (len(found) > 1))
    return checked(source, target, src, dst, blocks, found)


def match_layers(source: Side, target: Side, layer: Layers) -> list[Launch]:
    if layer is None:
        return [Launch(list(_all_layers(source, target)))]
    if source.num_layers is None and target.num_layers is None:
        raise ValueError("layer was given, but neither cache has a layer axis; leave it out")
    layers = layer if isinstance(layer, tuple | list) else (layer, layer)
    if len(layers) != 2:
        raise ValueError(f"layer must be one integer or (from, to), got {layer!r}")
    found = []
    for (a, here), (b, there) in itertools.product(*map(Side.candidates, (source, target), layers)):
        apart = source.starts[a + 1] <= target.starts[b] or target.starts[b + 1] <= source.starts[a]
        if not (apart and layers[0] is layers[1] and here is not None and there is not None):
            found.append(Launch([(CacheSlice(a), CacheSlice(b))], (here, there)))
    return found


def why_incompatible(source: Side, target: Side, pair: LayerPair, blocks: bool) -> str | None:
    """Why these two slices cannot exchange blocks or tokens, if they cannot."""
    a, b = (side.members[part.member].spec for side, part in zip((source, target), pair))
    if not blocks and a._per == "block":
        return f"single tokens of {a.format} cannot move, as a block shares a scale; move blocks"
    for name, here, there, fix in (
        ("format", a.format, b.format, "use jaxkv.convert"),
        (
            "num_heads",
            pair[0].heads or a.num_heads,
            pair[1].heads or b.num_heads,
            "see scatter_heads",
        ),
        ("head_dim", a.head_dim, b.head_dim, "use allocate_like"),
        ("value_dim", a.value_dim, b.value_dim, "use allocate_like"),
        ("block_size", a.block_size * blocks, b.block_size * blocks, "use transfer_tokens"),
    ):
        if str(here) != str(there):  # NumPy finds int8 equal to Scaled(int8, ...).
            return (
                f"{source.name} and {target.name} must have the same {name}, got {here} and "
                f"{there}; {fix}"
            )
    return None


def checked(
    source: Side, target: Side, src: Indices, dst: Indices, blocks: bool, found: list[Launch]
) -> Transfer:
    """Adds the checks of run-time values."""
    unit = "blocks" if blocks else "slots"
    src, dst = arguments.index_pairs(unit, src, dst)
    result = Transfer(source, target, src, dst, blocks, found if src.size else [])
    limits = tuple(min(map(result.limit, side.members)) for side in (source, target))
    checks.pairs(src, dst, unit=unit, limits=limits)
    for launch in result.launches if source is not target else ():
        for pair in launch.pairs:
            _check_scales(
                [x.members[p.member] for x, p in zip((source, target), pair)], pair, launch
            )
    return result


def _check_scales(caches: list[Cache], pair: LayerPair, launch: Launch) -> None:
    if not caches[0].spec._static or not checks.tracing():
        return
    spans = tuple(
        (x.layer, (x.layers or 1) * bool(spec.num_layers), x.head, x.heads * (spec._per == "head"))
        for x, spec in zip(pair, (cache.spec for cache in caches))
    )
    layers = [jnp.int32(0) if layer is None else layer for layer in launch.layers]
    for scales in zip(*(cache.scales for cache in caches)):
        checks.equal_scales(*scales, *layers, spans=spans)


def _all_layers(source: Side, target: Side) -> Iterator[LayerPair]:
    if source.starts[-1] != target.starts[-1]:
        raise ValueError(
            f"{source.name} and {target.name} must have as many layers, got {source.starts[-1]} "
            f"and {target.starts[-1]}; pass layer= to move one"
        )
    a = b = 0
    for start, end in itertools.pairwise(sorted({*source.starts, *target.starts})):
        a, b = a + (start == source.starts[a + 1]), b + (start == target.starts[b + 1])
        yield (
            CacheSlice(a, start - source.starts[a], end - start),
            CacheSlice(b, start - target.starts[b], end - start),
        )


def _members(slices: Iterable[CacheSlice]) -> Iterable[int]:
    return dict.fromkeys(part.member for part in slices)
