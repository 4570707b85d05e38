"""Turns a checked move into calls: in one pass, or through dense rows on the device."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxkv._cache.cache import Cache, on_host
from jaxkv._moves import primitives
from jaxkv._moves.primitives import CacheSlice
from jaxkv._moves.transfer import Access, Group, LayerPair, Transfer
from jaxkv._xla.sharding import ByHead

STAGE_BYTES = 16 << 20
"""Of rows staged at once, unless one layer needs more. They can stay in the GPU's L2 cache."""

MAX_CACHES = 64
"""On one side of a call. XLA's compile time is worse than quadratic in a call's updated arrays."""

T = TypeVar("T")


def call_key(cache: Cache) -> tuple[Any, ...]:
    """What the caches on one side of a call share: XLA needs one memory, a mesh one head count."""
    return on_host(cache.arrays[0]), cache.spec.num_heads, _varying(cache)


def _varying(cache: Cache) -> frozenset[Any]:
    """The `shard_map` axes that split it. One call would mark all its caches as split alike."""
    return jax.typeof(cache.arrays[0]).manual_axis_type.varying


def alike_members(caches: Iterable[Cache]) -> list[list[CacheSlice]]:
    """The places of those caches in their list, grouped by `call_key`."""
    groups: dict[Any, list[CacheSlice]] = {}
    for at, cache in enumerate(caches):
        groups.setdefault(call_key(cache), []).append(CacheSlice(at))
    return list(groups.values())


def batches(alike: Iterable[list[T]]) -> list[list[T]]:
    """Those lists, each cut into what one call may take."""
    return [x[at : at + MAX_CACHES] for x in alike for at in range(0, len(x), MAX_CACHES)]


def run(transfer: Transfer, disjoint: bool = False) -> Any:
    """The new target. Every source is read before any write, unless they are `disjoint`."""
    # In one pass, these would take a call for each pair of a read and a write.
    many_to_many = any(len(x.reads) > 1 and len(x.writes) > 1 for x in transfer.groups)
    if many_to_many or (not disjoint and _reads_a_target(transfer)):
        for group in staged_groups(transfer):
            write(transfer, group, read(transfer, group), destinations(transfer, group))
    else:
        for group in split_into_calls(transfer):
            for accesses in itertools.product(*group):
                _in_one_pass(transfer, *accesses)
    return transfer.target.result()


def staged_groups(transfer: Transfer) -> list[Group]:
    """The transfer's groups, each of which is to go through rows of its own."""
    if len(transfer.groups) <= 1:
        return split_into_calls(transfer)
    # A traced layer picks at most one of these groups, so those with like rows can share them.
    merged: dict[Any, tuple[dict[int, Access], dict[int, Access]]] = {}
    for group in transfer.groups:
        source = transfer.caches_of(group.pairs()[0])[0]
        spec, tokens = source.spec, source.spec.block_size * transfer.blocks
        key = str(spec.format), spec.num_heads, spec._widths, tokens, _varying(source)
        for by_member, (access,) in zip(merged.setdefault(key, ({}, {})), group):
            by_member[access.slices[0].member] = access
    return [Group([*reads.values()], [*writes.values()]) for reads, writes in merged.values()]


def read(transfer: Transfer, group: Group, **options: bool) -> list[jax.Array]:
    """The group's rows. The first read makes them, and any others write into them."""
    rows: list[jax.Array] = []
    # With these settings, JAX may look at every byte of the rows.
    staged = not any(jax.config.values[x] for x in ("jax_debug_nans", "jax_debug_infs"))
    first = functools.partial(primitives.gather, staged=staged)
    for access in group.reads:
        caches, slices = transfer.source.take(access.slices)
        operands = caches, transfer.src, access.layer, *([ByHead(rows)] if rows else [])
        gather = primitives.gather_into if rows else first
        rows = gather(*operands, slices=slices, blocks=transfer.blocks, **options)
    return rows


def write(
    transfer: Transfer, group: Group, rows: list[jax.Array], dst: jax.Array, **options: bool
) -> None:
    for access in group.writes:
        caches, slices = transfer.target.take(access.slices)
        operands = caches, dst, access.layer, ByHead(rows)
        caches = primitives.scatter(
            *operands, staged=True, slices=slices, blocks=transfer.blocks, **options
        )
        transfer.target.put(access.slices, caches)


def destinations(transfer: Transfer, group: Group) -> jax.Array:
    """The transfer's, with -1 where `read` finds no source."""

    def found_by(access: Access) -> jax.Array:
        source = transfer.source.members[access.slices[0].member]
        found = (transfer.src >= 0) & (transfer.src < transfer.limit(source))
        if access.layer is not None:
            found &= (access.layer >= 0) & (access.layer < (source.spec.num_layers or 1))
        return found

    return jnp.where(functools.reduce(operator.or_, map(found_by, group.reads)), transfer.dst, -1)


def split_into_calls(transfer: Transfer) -> list[Group]:
    """The transfer's groups, split so that a single call can make each read and each write."""
    groups = []
    for group in transfer.groups:
        if len(group.reads[0].slices) == 1:
            groups.append(group)
            continue
        alike: dict[Any, list[LayerPair]] = {}
        for pair in group.pairs():
            source, target = transfer.caches_of(pair)
            key = call_key(source), call_key(target), transfer.limit(source)
            alike.setdefault(key, []).append(pair)
        groups += [Group.of(pairs, group.layers) for pairs in batches(alike.values())]
    return groups


def _reads_a_target(transfer: Transfer) -> bool:
    pairs = [transfer.caches_of(pair) for group in transfer.groups for pair in group.pairs()]
    return not {id(a.arrays[0]) for a, _ in pairs}.isdisjoint(id(b.arrays[0]) for _, b in pairs)


def _in_one_pass(transfer: Transfer, read: Access, write: Access) -> None:
    sources, source_slices = transfer.source.take(read.slices)
    targets, slices = transfer.target.take(write.slices)
    src, dst = (transfer.src, read.layer), (transfer.dst, write.layer)
    operands = None if transfer.source is transfer.target else sources, targets, src, dst
    targets = primitives.transfer(*operands, slices=(source_slices, slices), blocks=transfer.blocks)
    transfer.target.put(write.slices, targets)
