"""Meshes, and caches split over them."""

import re

import jax
import numpy as np
from helpers import library_spec
from jax.sharding import AxisType, Mesh

import jaxkv

COLLECTIVES = re.compile(r"all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")


def make_mesh(mode="Auto", shape=(1, 4), backend="cpu"):
    devices = np.array(jax.devices(backend)[: np.prod(shape)]).reshape(shape)
    kind = AxisType.Explicit if mode == "Explicit" else AxisType.Auto
    return Mesh(devices, ("data", "model"), axis_types=(kind, kind))


def sharded(twin, mesh, memory="device", **axes):
    """A cache with the twin's bytes, split as `allocate` splits it."""
    spec, axes = library_spec(twin.spec), axes or {"head_axis": "model"}
    empty = jaxkv.allocate(spec, twin.num_blocks, memory=memory, mesh=mesh, **axes)
    leaves, structure = jax.tree.flatten(empty)
    arrays = twin.arrays() + twin.scale_arrays()
    return structure.unflatten(jax.device_put(arrays, [leaf.sharding for leaf in leaves]))
