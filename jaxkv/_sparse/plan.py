"""Plans a hot buffer's lookup, and the copy of its misses."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxkv._cache import view
from jaxkv._cache.arguments import MAX_INDEX
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache
from jaxkv._moves import plan as move
from jaxkv._xla.call import Call

# As in cc/sparse/params.h.
MAX_ENTRIES = 32768
_MAX_SHARED_COLUMNS = 4096

Array = TypeVar("Array")


class Resolve(NamedTuple):
    """What cc/sparse/handler.cc reads into a `Resolve`."""

    num_requests: int
    entries: int
    width: int
    group: int
    rows: int
    layers: int
    layered: bool
    narrow: bool
    max_length: int
    host_size: int
    requests: Buffer | None
    lengths: Buffer
    layer: Buffer | None
    selected: Buffer
    entry_slots: Buffer
    host_slots: Buffer
    tokens: Buffer
    lru: Buffer
    slots: Buffer
    sources: Buffer
    targets: Buffer
    scratch: Buffer | None

    @property
    def results(self) -> tuple[Buffer, ...]:
        return self.tokens, self.lru, self.slots, self.sources, self.targets


class SwapIn(NamedTuple):
    resolve: Resolve
    host_layer: Buffer | None
    cache_layer: Buffer | None
    regions: list[move.Region]


class Batch(NamedTuple, Generic[Array]):
    """The operands that say what each row selects."""

    selected: Array
    lengths: Array
    host_slots: Array
    requests: Array | None
    layer: Array | None


def resolve(hot: tuple[Buffer, ...], batch: Batch[Buffer], *, group_size: int) -> Call:
    plan = _lookup(hot, batch, group_size)
    return Call("resolve", plan, plan.results)


def swap_in(
    host: Cache, cache: Cache, hot: tuple[Buffer, ...], batch: Batch[Buffer], *, group_size: int
) -> Call:
    lookup = _lookup(hot, batch, group_size)
    # An entry is given only to a token that can be copied.
    layers = [x.spec.num_layers for x in (host, cache)]
    fewest = min(filter(None, [lookup.layers, *layers]))
    lookup = lookup._replace(layers=fewest, host_size=host._num_slots)
    host_layer, cache_layer = (batch.layer if count else None for count in layers)
    pairs = zip(view.moving(host), view.moving(cache), strict=True)
    regions = move.regions(pairs, blocks=False, all_layers=False)
    plan = SwapIn(lookup, host_layer, cache_layer, regions)
    return Call("swap_in", plan, (cache, *lookup.results), of_indices=lookup.results)


def _lookup(hot: tuple[Buffer, ...], batch: Batch[Buffer], group_size: int) -> Resolve:
    tokens, lru, entry_slots = hot
    *layers, requests, entries = tokens.shape
    rows, width = batch.selected.shape
    columns = width * group_size
    cells = 2 << (columns - 1).bit_length()

    def new(*shape: int) -> Buffer:
        return Buffer((rows, *shape), np.dtype(np.int32))

    return Resolve(
        num_requests=requests,
        entries=entries,
        width=width,
        group=group_size,
        rows=rows,
        layers=layers[0] if layers else MAX_INDEX,
        layered=bool(layers),
        narrow=lru.dtype == np.int16,
        max_length=batch.host_slots.shape[1],
        host_size=MAX_INDEX,
        requests=batch.requests,
        lengths=batch.lengths,
        layer=batch.layer,
        selected=batch.selected,
        entry_slots=entry_slots,
        host_slots=batch.host_slots,
        tokens=tokens,
        lru=lru,
        slots=new(columns),
        sources=new(columns),
        targets=new(columns),
        scratch=new(2, cells) if columns > _MAX_SHARED_COLUMNS else None,
    )
