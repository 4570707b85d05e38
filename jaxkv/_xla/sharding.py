"""Runs a call on each device's share of the heads, so that no cache is ever gathered."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import NamedSharding, PartitionSpec

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache, MeshAxis
from jaxkv._xla import unstable

Function = Callable[..., Sequence[jax.Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByHead:
    """Marks a pytree of arrays `[..., H, n]`, where H is a multiple of the cache's heads.

    Attributes:
        leads: If the cache has one head, every device holds it, and this array's own sharding
            says how the call is split.
    """

    arrays: Any
    leads: bool = dataclasses.field(default=False, metadata={"static": True})


def unwrap(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.arrays if isinstance(x, ByHead) else x, tree, is_leaf=_is_node)


def caches_in(tree: Any) -> list[Cache]:
    return _nodes(tree, Cache)


def by_head_in(tree: Any) -> list[Any]:
    """The leaves that `ByHead` marks."""
    return jax.tree.leaves(_nodes(tree, ByHead))


def replicated(x: jax.Array, axes: int | None = None) -> jax.Array:
    """`x` with no Explicit mesh axis splitting it, as sorting, slicing and indexing require.

    Args:
        axes: Only so many leading axes become whole.
    """
    sharding = jax.typeof(x).sharding
    whole = tuple(sharding.spec)[:axes]
    spec = jax.P(*(None for _ in whole), *tuple(sharding.spec)[len(whole) :])
    return jax.sharding.reshard(x, sharding.update(spec=spec)) if any(whole) else x


def mesh_of(avals: Sequence[Any]) -> Any:
    """The abstract mesh of a call, if it has axes that the caller has not made manual."""
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh and (mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)):
        return mesh
    return None


def refuse_unknown_mesh(ctx: Any, operands: Any) -> None:
    """For a call that was traced without a mesh, in a program that turns out to have one."""
    devices = unstable.num_devices(ctx)
    if devices > 1 and caches_in(operands):
        raise ValueError(
            f"this program runs on {devices} devices, but its mesh was unknown while tracing, so "
            "a sharded cache would be gathered; call it under jax.set_mesh(mesh)"
        )


def split(
    rebind: Function,
    local: Function,
    operands: Any,
    results: list[Buffer],
    returned: list[Cache],
    avals: Sequence[Any],
    mesh: Any,
) -> Any:
    """A jaxpr that makes the call on each shard.

    Args:
        returned: The caches among the results, new ones included.
        rebind: Makes the call, and splits it along any mesh axes that remain.
        local: Makes the call on arrays that are one device's.
    """
    heads = _HeadAxes(operands, results, returned)
    sizes = [mesh.shape[axis] for axis in mesh.auto_axes if mesh.shape[axis] > 1]
    if sizes and (mesh.explicit_axes or mesh.manual_axes):  # `custom_partitioning` loses the mesh.
        raise ValueError(
            f"Auto mesh axes cannot stand beside Explicit or Manual ones, got {mesh}; make them "
            "Explicit, or name them in jax.shard_map too"
        )
    if mesh.explicit_axes:
        function = _explicit(rebind, heads, avals, mesh)
    elif heads.count > 1 and all(heads.count % size for size in sizes):
        function = _unsplit_heads(_auto(local, heads), heads)
    else:
        function = _auto(local, heads)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(function)(*avals)


class _HeadAxes:
    """Which axis of each operand and result holds the heads."""

    def __init__(self, operands: Any, results: list[Buffer], returned: list[Cache]) -> None:
        self.caches: list[Cache] = caches_in(operands)
        self.operands, self.results = jax.tree.leaves(operands), results
        dense = by_head_in(operands) + [x for x in results if x.by_head]
        self.axes: dict[Buffer, int | None] = {x: len(x.shape) - 2 for x in dense}
        self.leader: Buffer | None = None
        if all(cache.spec.num_heads == 1 for cache in self.caches):
            self.leader = next((x.arrays for x in _nodes(operands, ByHead) if x.leads), None)
        if self.leader:
            self.count = self.leader.shape[-2]
            return
        for cache in self.caches + returned:
            positions = (leaf.position("H") for leaf in cache._structure.leaves)
            self.axes |= zip(jax.tree.leaves(cache), positions)
        alike = len({cache.spec.num_heads for cache in self.caches}) == 1
        self.count = math.gcd(*(cache._head_groups for cache in self.caches)) if alike else 1
        if self.count == 1:
            self.axes = {}

    def specs(self, given: Sequence[PartitionSpec], mesh: Any) -> list[tuple[PartitionSpec, ...]]:
        """Of the operands and of the results, from how the caches' arrays are split."""
        specs = dict(zip(self.operands, given))
        found: set[MeshAxis] = set()
        for array in (array for cache in self.caches for array in cache.arrays):
            entries = dict(enumerate(specs[array]))
            found.add(entries.pop(self.axes.get(array), None))  # type: ignore[arg-type]
            if any(entries.values()) or len(found) > 1:
                shown = ", ".join(f"{x} as {specs[x.arrays[0]]}" for x in self.caches)
                raise ValueError(
                    "outside jax.shard_map, the caches of one call must have equal head counts and "
                    f"be split alike, by heads alone; got {shown}. Split only an axis that starts "
                    "with the heads, as jaxkv.partition_specs does"
                )
        axis = found.pop() if found else None
        if self.count % (ways := math.prod(mesh.shape[x] for x in jax.tree.leaves(axis))):
            raise ValueError(
                f"{self.caches[0]} is split {ways} ways, which cuts through its heads; use a mesh "
                f"axis whose size divides {self.count}"
            )
        if self.leader:
            axis = dict(enumerate(specs[self.leader])).get(len(self.leader.shape) - 2)

        def spec(x: Buffer) -> PartitionSpec:
            return PartitionSpec(
                *(axis if at == self.axes.get(x) else None for at in range(len(x.shape)))
            )

        return [tuple(map(spec, buffers)) for buffers in (self.operands, self.results)]


def _explicit(rebind: Function, heads: _HeadAxes, avals: Sequence[Any], mesh: Any) -> Function:
    in_specs, out_specs = heads.specs([aval.sharding.spec for aval in avals], mesh)
    per_shard = jax.shard_map(
        lambda *leaves: tuple(rebind(*leaves)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def place(x: jax.Array, spec: PartitionSpec) -> jax.Array:
        return x if jax.typeof(x).sharding.spec == spec else jax.sharding.reshard(x, spec)

    return lambda *leaves: per_shard(*map(place, leaves, in_specs))


def _auto(local: Function, heads: _HeadAxes) -> Function:
    def call(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(local(*leaves))

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        specs = heads.specs([x.sharding.spec for x in operands], mesh)
        in_shardings, out_shardings = (
            tuple(NamedSharding(mesh, spec) for spec in side) for side in specs
        )
        return mesh, call, out_shardings, in_shardings

    # Heads are one factor throughout. Every other axis is a factor of its own, so that
    # `partition` sees a cache that is split some other way, and can refuse it.
    sizes: dict[str, Any] = {}
    mappings: dict[Buffer, ArrayMapping] = {}
    for number, x in enumerate(dict.fromkeys(heads.operands + heads.results)):
        factors: list[Any] = [f"b{number}_{at}" for at in range(len(x.shape))]
        if (at := heads.axes.get(x)) is not None:
            if x.shape[at] > heads.count:
                sizes[factors[at]] = x.shape[at] // heads.count
            factors[at] = CompoundFactor("h", factors[at]) if factors[at] in sizes else "h"
        mappings[x] = ArrayMapping(*factors)
    if sizes and not any("h" in mapping for mapping in mappings.values()):
        sizes["h"] = heads.count
    sides = (tuple(mappings[x] for x in side) for side in (heads.operands, heads.results))
    function = custom_partitioning(call)
    function.def_partition(partition, sharding_rule=SdyShardingRule(*sides, **sizes))
    return function


def _unsplit_heads(function: Function, heads: _HeadAxes) -> Function:
    """For heads that no mesh axis divides.

    XLA would split them over part of an axis, which `custom_partitioning` cannot describe. So the
    other arrays are constrained to be replicated. Caches are not, so that `partition` still refuses
    one that is split.
    """
    unconstrained = set(jax.tree.leaves(heads.caches))

    def constrain(arrays: Sequence[jax.Array], buffers: list[Buffer]) -> list[jax.Array]:
        return [
            x if buffer in unconstrained else jax.lax.with_sharding_constraint(x, PartitionSpec())
            for x, buffer in zip(arrays, buffers)
        ]

    return lambda *leaves: constrain(function(*constrain(leaves, heads.operands)), heads.results)


def _is_node(x: Any) -> bool:
    return isinstance(x, Cache | ByHead)


def _nodes(tree: Any, kind: type) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, is_leaf=_is_node) if isinstance(x, kind)]
