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


class Access(NamedTuple):
    """What one kernel call reads or writes. It does nothing if `layer` is out of range."""

    slices: list[CacheSlice]
    layer: jax.Array | None = None


class Group(NamedTuple):
    """Reads and writes of like rows.

    There are several of either where a traced layer may pick any member of a list. At run time at
    most one read and one write find their layer, and the rows go from that read to that write.
    """

    reads: list[Access]
    writes: list[Access]

    @classmethod
    def of(cls, pairs: Sequence[LayerPair], layers: Sequence[Any] = (None, None)) -> "Group":
        """One read and one write, which move each pair's first slice to its second."""
        return cls(*([Access(list(slices), layer)] for slices, layer in zip(zip(*pairs), layers)))

    @property
    def layers(self) -> tuple[jax.Array | None, jax.Array | None]:
        """Of the first read and the first write."""
        return self.reads[0].layer, self.writes[0].layer

    def pairs(self) -> list[LayerPair]:
        """Those of the first read or the first write. If they all match, so do the others."""
        ends = [(self.reads[0], x) for x in self.writes]
        ends += [(x, self.writes[0]) for x in self.reads[1:]]
        return [pair for read, write in ends for pair in zip(read.slices, write.slices)]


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

    def candidates(self, layer: Layer | None) -> list[Access]:
        """An access to each member that may hold `layer`, with that layer's number there."""
        if self.num_layers is None:
            return [Access([CacheSlice()])]
        index: Any = arguments.layer(layer, self.num_layers)
        checks.below(index, name="layer", limit=self.num_layers)
        return [
            Access([CacheSlice(member)], index - start if start else index)
            for member, (start, end) in enumerate(itertools.pairwise(self.starts))
            if not arguments.is_static(layer) or start <= layer < end  # type: ignore[arg-type, operator]
        ]


class Transfer(NamedTuple):
    """A move of blocks or tokens, with its arguments checked."""

    source: Side
    target: Side
    src: jax.Array
    dst: jax.Array
    blocks: bool
    groups: list[Group]

    def limit(self, cache: Cache) -> int:
        return cache.num_blocks if self.blocks else cache._num_slots

    def caches_of(self, pair: LayerPair) -> tuple[Cache, Cache]:
        return self.source.members[pair[0].member], self.target.members[pair[1].member]


def prepare(
    source: Side, target: Side, src: Indices, dst: Indices, *, blocks: bool, layer: Layers = None
) -> Transfer:
    """The move between like layers of two sides."""
    groups = match_layers(source, target, layer)
    pairs = [pair for group in groups for pair in group.pairs()]
    for pair in pairs:
        if problem := why_incompatible(source, target, pair, blocks):
            hint = ". A traced layer may pick these members; pass a static one, or only like caches"
            raise ValueError(problem + hint * (layer is not None and len(pairs) > 1))
    return checked(source, target, src, dst, blocks, groups)


def match_layers(source: Side, target: Side, layer: Layers) -> list[Group]:
    """One group; or, where one traced layer serves both sides, one for each pair it may pick."""
    if layer is None:
        if source.starts[-1] != target.starts[-1]:
            raise ValueError(
                f"{source.name} and {target.name} must have as many layers, got "
                f"{source.starts[-1]} and {target.starts[-1]}; pass layer= to move one"
            )
        return [Group.of(list(_common_layers(source, target)))]
    if source.num_layers is None and target.num_layers is None:
        raise ValueError("layer was given, but neither cache has a layer axis; leave it out")
    layers = layer if isinstance(layer, tuple | list) else (layer, layer)
    if len(layers) != 2:
        raise ValueError(f"layer must be one integer or (from, to), got {layer!r}")
    reads, writes = source.candidates(layers[0]), target.candidates(layers[1])
    shared = layers[0] is layers[1] and source.num_layers and target.num_layers
    if not shared or arguments.is_static(layers[0]):
        return [Group(reads, writes)]
    return [Group([reads[a.member]], [writes[b.member]]) for a, b in _common_layers(source, target)]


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
    source: Side, target: Side, src: Indices, dst: Indices, blocks: bool, groups: list[Group]
) -> Transfer:
    """Adds the checks of run-time values."""
    unit = "blocks" if blocks else "slots"
    src, dst = arguments.index_pairs(unit, src, dst)
    result = Transfer(source, target, src, dst, blocks, groups if src.size else [])
    limits = tuple(min(map(result.limit, side.members)) for side in (source, target))
    checks.pairs(src, dst, unit=unit, limits=limits)
    for group in result.groups if source is not target and checks.tracing() else ():
        for at in range(len(group.reads[0].slices)):
            _check_scales(result, group, at)
    return result


def _check_scales(transfer: Transfer, group: Group, at: int) -> None:
    """Compares the static scales of slice `at` of the group's reads with those of its writes."""
    if not transfer.source.members[group.reads[0].slices[at].member].spec._static:
        return
    operands, spans = [], []
    for side, accesses in zip((transfer.source, transfer.target), group):
        slices = [x.slices[at] for x in accesses]
        caches = [side.members[x.member] for x in slices]
        layers = [jnp.int32(0) if x.layer is None else x.layer for x in accesses]
        operands.append([(cache.scales, layer) for cache, layer in zip(caches, layers)])
        spans.append(tuple(map(_span, caches, slices)))
    checks.equal_scales(*operands, spans=tuple(spans))


def _span(cache: Cache, part: CacheSlice) -> tuple[int, int, int, int]:
    layers = (part.layers or 1) if cache.spec.num_layers else 0
    return part.layer, layers, part.head, part.heads if cache.spec._per == "head" else 0


def _common_layers(source: Side, target: Side) -> Iterator[LayerPair]:
    """The layers that both sides have, cut wherever a member of either ends."""
    last = min(source.starts[-1], target.starts[-1])
    cuts = sorted(x for x in {*source.starts, *target.starts} if x <= last)
    a = b = 0
    for start, end in itertools.pairwise(cuts):
        a, b = a + (start == source.starts[a + 1]), b + (start == target.starts[b + 1])
        yield (
            CacheSlice(a, start - source.starts[a], end - start),
            CacheSlice(b, start - target.starts[b], end - start),
        )


def _members(slices: Iterable[CacheSlice]) -> Iterable[int]:
    return dict.fromkeys(part.member for part in slices)
