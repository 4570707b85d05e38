"""`Cache`: a pytree of arrays whose shapes give its layer, block and head counts."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxkv._cache import reshaped
from jaxkv._cache.arguments import MAX_INDEX
from jaxkv._cache.spec import ArraySpec, CacheSpec

MeshAxis = str | tuple[str, ...] | None

# JAX types such an array as a device's, and aborts the process if it is donated.
UNPINNED = "unpinned_host"
UNPINNED_MESSAGE = (
    f"a cache must be in device or pinned_host memory, got an array in {UNPINNED}; move it with "
    "jax.device_put of a NumPy array"
)


class Kind(NamedTuple):
    """The static part of a cache. `spec` holds 1 or None for the counts that shapes give."""

    spec: CacheSpec
    flat: bool  # arrays are `[P, n]`, and may have padding
    forms: reshaped.Forms = ()  # of arrays with merged or split axes

    @classmethod
    def of(cls, spec: CacheSpec, flat: bool = False) -> "Kind":
        # With blocks before layers, an array sliced by layer could pass for one sliced by block.
        layers = spec.num_layers and 1 if spec.layout._arrays[0][0] != "L" else None
        heads = spec.num_heads if flat else 1
        return cls(dataclasses.replace(spec, num_layers=layers, num_heads=heads), flat)


class Structure(NamedTuple):
    spec: CacheSpec
    num_blocks: int
    leaves: tuple[ArraySpec, ...]  # the arrays, then the scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """A paged KV cache. Make one with `allocate`, `allocate_like` or `wrap`.

    Attributes:
        arrays: K's and V's, or one array, as the layout has it.
        scales: K's and V's for a `Scaled` format or `NVFP4`; otherwise empty.
    """

    arrays: tuple[Any, ...]
    scales: tuple[Any, ...]
    _kind: Kind = dataclasses.field(metadata={"static": True})

    @property
    def spec(self) -> CacheSpec:
        """With the arrays' own layer and head counts: inside `shard_map`, the local ones."""
        return self._structure.spec

    @property
    def num_blocks(self) -> int:
        return self._structure.num_blocks

    @property
    def _num_slots(self) -> int:
        return self.num_blocks * self.spec.block_size

    @property
    def _head_groups(self) -> int:
        """The most parts into which the arrays' shapes let the heads be split."""
        arrays = self._structure.leaves[: len(self.arrays)]
        sizes = (1 if (at := x.position("H")) is None else x.shape[at] for x in arrays)
        return math.gcd(self.spec.num_heads, *sizes)

    @functools.cached_property
    def _structure(self) -> Structure:
        leaves = (*self.arrays, *self.scales)
        return _read_structure(self._kind, tuple((x.shape, np.dtype(x.dtype)) for x in leaves))

    def _with(self, leaves: Iterable[Any]) -> "Cache":
        """The same kind of cache with these arrays, then scales."""
        flat, count = tuple(leaves), len(self.arrays)
        return Cache(flat[:count], flat[count:], self._kind)

    def __repr__(self) -> str:
        leaves = (*self.arrays, *self.scales)
        shown = (f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else repr(x) for x in leaves)
        return f"Cache({self._kind.spec.format}, {self._kind.spec.layout}, {', '.join(shown)})"


def on_host(array: Any) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def expect_cache(name: str, value: Any) -> Cache:
    if not isinstance(value, Cache):
        raise TypeError(
            f"{name} must be a jaxkv.Cache, got {type(value).__name__}; "
            "make one with jaxkv.allocate, or of your own arrays with jaxkv.wrap"
        )
    return value


def partition_specs(
    cache: Cache, *, head_axis: MeshAxis = None, block_axis: MeshAxis = None
) -> Cache:
    """The cache's pytree of `PartitionSpec`s, with heads and blocks split along these mesh axes."""
    spec, _, leaves = expect_cache("cache", cache)._structure
    for name, axis, wanted in (
        ("head", "H", head_axis and spec.num_heads > 1),
        ("block", "P", block_axis),
    ):
        if wanted and leaves[0].position(axis) is None:
            raise ValueError(
                f"{name}_axis cannot split {'flat' if cache._kind.flat else 'these'} arrays, as no "
                f"axis of {cache} starts with the {name}s; wrap them as {spec._arrays(1)[0].names}"
            )
    return cache._with(partition(leaf, head_axis, block_axis) for leaf in leaves)


def partition(array: ArraySpec, head_axis: MeshAxis, block_axis: MeshAxis) -> PartitionSpec:
    return PartitionSpec(*({"H": head_axis, "P": block_axis}.get(axis[0]) for axis in array.axes))


def mesh_axes(cache: Cache, spec: PartitionSpec) -> tuple[MeshAxis, MeshAxis]:
    """Those that split the heads and the blocks, if `spec` is that of the cache's first array."""
    split = dict(zip((axis[0] for axis in cache._structure.leaves[0].axes), spec))
    return split.get("H"), split.get("P")


def check_size(spec: CacheSpec, num_blocks: int) -> None:
    if not 0 < num_blocks * spec.block_size <= MAX_INDEX:
        raise ValueError(
            f"a cache must have at least one block and fewer than 2**31 slots, got {num_blocks} "
            f"blocks of {spec.block_size}; change num_blocks"
        )


def _leaves(spec: CacheSpec, num_blocks: int, flat: bool) -> tuple[ArraySpec, ...]:
    arrays = spec._arrays(num_blocks)
    if flat:
        sizes = (math.prod(array.shape[1 + bool(spec.num_layers) :]) for array in arrays)
        arrays = tuple(spec._array("L P D", num_blocks, size, spec._dtype) for size in sizes)
    return arrays + spec._scales(num_blocks)


def _structure_of(kind: Kind, shape: tuple[int, ...]) -> Structure:
    """Of a cache whose first array has that shape."""
    spec = kind.spec
    if kind.forms:
        spec, num_blocks, arrays = reshaped.read(spec, kind.forms, shape)
        return Structure(spec, num_blocks, (*arrays, *spec._scales(num_blocks)))
    first = _leaves(spec, 1, kind.flat)[0]
    if spec.layout._arrays[0][0] == "L" and len(shape) > len(first.axes):
        first = _leaves(dataclasses.replace(spec, num_layers=1), 1, kind.flat)[0]
    if len(shape) != len(first.axes):
        raise ValueError(
            f"a {spec.layout} cache's first array must be {first.names}, got shape {shape}; "
            "use jax.vmap for a batch of caches"
        )
    counts = {axis[0]: size // len(axis) for axis, size in zip(first.axes, shape)}
    heads = counts.get("H", spec.num_heads)
    spec = dataclasses.replace(spec, num_layers=counts.get("L"), num_heads=heads)
    return Structure(spec, counts["P"], _leaves(spec, counts["P"], kind.flat))


@functools.lru_cache(maxsize=4096)
def _read_structure(kind: Kind, given: tuple[tuple[tuple[int, ...], np.dtype], ...]) -> Structure:
    """Takes the counts from the first array, and checks every array against them."""
    spec, num_blocks, leaves = structure = _structure_of(kind, given[0][0])
    check_size(spec, num_blocks)
    num_arrays = len(spec._arrays(1))
    for at, (leaf, (shape, dtype)) in enumerate(zip(leaves, given, strict=True)):
        padded = kind.flat and at < num_arrays
        wider = padded and shape[:-1] == leaf.shape[:-1] and shape[-1] > leaf.shape[-1]
        if not (shape == leaf.shape or wider) or dtype != leaf.dtype:
            name = f"arrays[{at}]" if at < num_arrays else f"scales[{at - num_arrays}]"
            raise ValueError(
                f"{name} must be {leaf.dtype}{list(leaf.shape)}{' or wider' * padded}, got "
                f"{dtype}{list(shape)}, for {num_blocks} blocks of {spec}"
            )
    return structure
