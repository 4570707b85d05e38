"""New caches, on a device or its host."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxkv import layouts
from jaxkv._cache import arguments
from jaxkv._cache.cache import Cache, Kind, MeshAxis, check_size, expect_cache, mesh_axes, partition
from jaxkv._cache.spec import ArraySpec, CacheSpec

HOST = "pinned_host"


def allocate(
    spec: CacheSpec,
    num_blocks: int,
    *,
    memory: str = "device",
    scales: Sequence[Any] | None = None,
    mesh: Mesh | None = None,
    head_axis: MeshAxis = None,
    block_axis: MeshAxis = None,
) -> Cache:
    """A zeroed cache of fewer than 2**31 slots.

    Args:
        memory: `"device"`, or `"pinned_host"`, which never passes through device memory.
        scales: Static scales `(k, v)`, or `(k,)` without V, broadcast to their shape. Default 1.
        mesh: Splits heads along `head_axis` and blocks along `block_axis`. A cache split by
            blocks is used inside `shard_map`, with local ids.
    """
    expect_spec(spec)
    if not isinstance(mesh, Mesh | AbstractMesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}; see jax.make_mesh")
    if mesh is None and (head_axis or block_axis):
        raise ValueError("head_axis and block_axis name axes of a mesh; pass mesh= too")
    return _allocate(spec, num_blocks, memory, scales, mesh, head_axis, block_axis)


def allocate_like(
    cache: Cache, num_blocks: int, *, memory: str = "device", layout: layouts.Layout | None = None
) -> Cache:
    """A zeroed cache with that cache's spec, sharding and static scales."""
    spec = expect_cache("cache", cache).spec
    scales = cache.scales if spec._static else None
    spec = dataclasses.replace(spec, layout=layout or spec.layout)
    return allocate_beside(cache, spec, num_blocks, memory, scales)


def allocate_beside(
    cache: Cache, spec: CacheSpec, num_blocks: int, memory: str, scales: Sequence[Any] | None
) -> Cache:
    """A new cache on the devices of `cache`, split as it is."""
    array = cache.arrays[0]
    sharding: Any = None
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding if any(jax.typeof(array).sharding.spec) else None
    elif isinstance(array, jax.Array):
        sharding = array.sharding
    if not isinstance(sharding, NamedSharding):
        return _allocate(spec, num_blocks, memory, scales, sharding)
    axes = mesh_axes(cache, sharding.spec)
    return _allocate(spec, num_blocks, memory, scales, sharding.mesh, *axes)


def expect_spec(spec: Any) -> None:
    if not isinstance(spec, CacheSpec):
        raise TypeError(f"spec must be a jaxkv.CacheSpec, got {type(spec).__name__}")
    if jax.dtypes.canonicalize_dtype(spec._dtype) != spec._dtype:
        raise ValueError(f"format {spec.format} needs 64-bit types; set jax_enable_x64")


def static_scales(spec: CacheSpec, scales: Sequence[Any] | None) -> list[Any]:
    """As float32 arrays of their full shape. Those that have values yet are checked."""
    if not spec._static:
        if not (scales is None or (isinstance(scales, tuple | list) and not scales)):
            raise ValueError(f"scales was given, but {spec.format} has no static scales")
        return []
    shape, count = spec._scales(1)[0].shape, len(spec._widths)
    scales = (1.0,) * count if scales is None else scales
    if not isinstance(scales, tuple | list) or len(scales) != count:
        raise ValueError(f"scales must be {'(k, v)' if count == 2 else '(k,)'}, got {scales!r}")
    arrays = []
    for scale in scales:
        readable = not isinstance(scale, jax.core.Tracer | jax.ShapeDtypeStruct)
        readable = readable and getattr(scale, "is_fully_addressable", True)
        if readable:
            scale = np.asarray(scale, np.float32)
            if not (np.isfinite(scale) & (scale >= 2**-126)).all():  # Or 1 / scale may overflow.
                raise ValueError(f"scales must be finite and positive, from 2**-126, got {scale}")
        if scale.ndim > len(shape) or any(
            a not in (1, b) for a, b in zip(scale.shape[::-1], shape[::-1])
        ):
            raise ValueError(f"scales must broadcast to {shape}, got shape {scale.shape}")
        if (scale.shape, scale.dtype) != (shape, np.float32):
            scale = (np if readable else jnp).broadcast_to(scale, shape).astype(np.float32)
        arrays.append(scale)
    return arrays


def _allocate(
    spec: CacheSpec,
    num_blocks: int,
    memory: str,
    scales: Sequence[Any] | None,
    place: Any,  # a mesh, one device's sharding, or None for the default device
    head_axis: MeshAxis = None,
    block_axis: MeshAxis = None,
) -> Cache:
    num_blocks = arguments.count("num_blocks", num_blocks)
    check_size(spec, num_blocks)
    if memory not in ("device", HOST):
        raise ValueError(f"memory must be 'device' or '{HOST}', got {memory!r}")
    for name, axis, size in (
        ("head", head_axis, spec.num_heads),
        ("block", block_axis, num_blocks),
    ):
        ways = math.prod(place.shape.get(x, 0) for x in jax.tree.leaves(axis))
        if not ways or size % ways:
            raise ValueError(
                f"{name}_axis must name a mesh axis whose size divides the {size} {name}s, got "
                f"{axis!r} of {dict(place.shape)}"
            )
    probe = jax.lax.optimization_barrier(np.zeros(1, np.int32))
    if isinstance(probe, jax.core.Tracer) and memory == HOST:
        raise ValueError("a pinned_host cache cannot be made while tracing; make it outside jit")
    if place is None and not isinstance(probe, jax.core.Tracer):
        # Committed, as a step's result may be: the step would otherwise compile a second time.
        place = getattr(probe.sharding, "mesh", probe.sharding)

    # That back end aborts if a pinned array is donated, and all its memory is the host's anyway.
    kind = "device" if (jax.__version__, jax.default_backend()) == ("0.10.0", "cpu") else memory

    def sharding_of(array: ArraySpec) -> Sharding | None:
        if place is None or isinstance(place, Sharding):
            return place and place.with_memory_kind(kind)
        sharding = NamedSharding(place, partition(array, head_axis, block_axis))
        return sharding.with_memory_kind(kind) if isinstance(place, Mesh) else sharding

    def zeros(array: ArraySpec) -> jax.Array:
        sharding = sharding_of(array)
        if sharding and memory == HOST:
            return _pinned_zeros(array, sharding)
        return _held(jnp.zeros(array.shape, array.dtype, device=sharding), sharding)

    def own_copy(value: Any, array: ArraySpec) -> jax.Array:  # which can be donated
        if isinstance(probe, jax.core.Tracer):
            return _held(jnp.array(value), sharding_of(array))
        return jax.device_put(value.copy(), sharding_of(array))

    static, leaves = static_scales(spec, scales), spec._scales(num_blocks)
    arrays = tuple(map(zeros, spec._arrays(num_blocks)))
    made = map(own_copy, static, leaves) if static else map(zeros, leaves)
    return Cache(arrays, tuple(made), Kind.of(spec, bool(spec._format.page)))


def _held(array: jax.Array, sharding: Sharding | None) -> jax.Array:
    """While tracing, only a constraint gives a new array its sharding."""
    if not isinstance(array, jax.core.Tracer) or not isinstance(sharding, NamedSharding):
        return array
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)
    return jax.lax.with_sharding_constraint(array, sharding)


def _pinned_zeros(array: ArraySpec, sharding: Sharding) -> jax.Array:
    shard = sharding.shard_shape(array.shape)
    needed = math.prod(shard) * array.dtype.itemsize * len(sharding.addressable_devices)
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    problem = f"cannot pin {needed / 2**30:.1f} GiB of this host's {installed / 2**30:.1f}"
    if needed > installed:
        raise MemoryError(f"{problem}; use fewer blocks")
    try:
        if sharding.is_fully_addressable:
            zeros = jax.device_put(np.zeros(array.shape, array.dtype), sharding)
        else:  # `device_put` would compare the processes' zeros on their devices.
            zeros = jax.make_array_from_callback(
                array.shape, sharding, lambda _: np.zeros(shard, array.dtype)
            )
        return zeros.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        raise MemoryError(
            f"{problem}; use fewer blocks, or raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
        ) from error
