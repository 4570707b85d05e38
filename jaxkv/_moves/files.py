"""Saving blocks to a file, and loading them into a host pool."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxkv._cache import arguments
from jaxkv._cache.allocate import HOST, allocate_like
from jaxkv._cache.arguments import Indices
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._cache.spec import CacheSpec
from jaxkv._moves import file_format
from jaxkv._moves.staging import Staging, staged_arrays
from jaxkv._xla import checks


def save_blocks(
    path: str | os.PathLike[str], cache: Cache, blocks: Indices, *, tag: str = ""
) -> None:
    """Writes those blocks of a cache in device or host memory, with their scales and the spec.

    The file appears whole or not at all, and an older one survives a failure. Call it outside
    `jit`. It needs the extra `jaxkv[files]`.

    Args:
        blocks: At least one, and no padding. In a cache split by blocks, ids count over all shards.
        tag: What `load_blocks` must be given too. Name the weights here.
    """
    path = _check_call("save_blocks", path, tag)
    spec = expect_cache("cache", cache).spec
    ids = np.asarray(arguments.indices("blocks", blocks)).ravel()
    if not ids.size:
        raise ValueError("blocks must name at least one block, got none")
    if (invalid := np.asarray(blocks).ravel()[(ids < 0) | (ids >= cache.num_blocks)]).size:
        raise ValueError(
            f"blocks must be from 0 to {cache.num_blocks - 1}, with no padding, got {invalid[0]}"
        )
    tensors = {name: np.empty(shape, np.uint8) for name, shape in _shapes(spec, ids.size).items()}
    staging = Staging("cache", cache, ids.size)
    with jax.set_mesh(staging.mesh):
        for chunk in staging.chunks():
            for tensor, values in zip(tensors.values(), staging.read(cache, ids[chunk])):
                tensor[chunk].view(values.dtype)[...] = values
    header = {"spec": _describe(spec), "num_blocks": ids.size, "tag": tag}
    file_format.write(path, header, tensors | _static_scales(cache))


def load_blocks(path: str | os.PathLike[str], like: Cache, *, tag: str = "") -> Cache:
    """A new host pool whose blocks 0 to n - 1 are those that `save_blocks` wrote.

    It is what `allocate_like(like, n, memory="pinned_host")` gives, whatever the writer's layout
    and sharding. Call it outside `jit`. It needs the extra `jaxkv[files]`.

    Raises:
        ValueError: If the file has another format, shape, static scale or `tag`, or is short,
            corrupted or of another kind.
    """
    path = _check_call("load_blocks", path, tag)
    spec = expect_cache("like", like).spec
    with file_format.reading(path) as file:
        _check_header(path, file.header, spec, tag)
        count = file.header["num_blocks"]
        shapes, static = _shapes(spec, count), _static_scales(like)
        file.expect(shapes | {name: scales.shape for name, scales in static.items()})
        unequal = [name for name, x in static.items() if not np.array_equal(file.read(name), x)]
        file.verify()
        if unequal:
            raise ValueError(
                f"{path} was saved with other static scales than like has: {' and '.join(unequal)}"
            )
        staging = Staging("like", like, count)
        if count % staging.ways:
            raise ValueError(
                f"{path} holds {count} blocks, which do not divide among like's {staging.ways} "
                "shards of blocks; load it with a like that is not split by blocks"
            )
        dtypes = [array.dtype for array in staged_arrays(spec, count)]
        with jax.set_mesh(staging.mesh):
            pool = allocate_like(like, count, memory=HOST)
            for chunk in staging.chunks():
                values = [file.read(name, chunk).view(x) for name, x in zip(shapes, dtypes)]
                pool = staging.write(pool, np.arange(chunk.start, chunk.stop), values)
        file.verify()
    return pool


def _check_call(name: str, path: Any, tag: Any) -> Path:
    file_format.library()
    if checks.tracing():
        raise ValueError(f"{name} cannot run while tracing; call it outside jit")
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    if not isinstance(tag, str):
        raise TypeError(f"tag must be a string, got {tag!r}")
    return Path(os.fsdecode(path))


def _check_header(path: Path, header: dict[str, Any], spec: CacheSpec, tag: str) -> None:
    for name, own in _describe(spec).items():
        if (saved := header["spec"][name]) != own:
            what = "format" if name == "format" else f"shape: {name}"
            raise ValueError(f"{path} was saved with another {what} {saved}, where like has {own}")
    if header["tag"] != tag:
        raise ValueError(f"{path} was saved with tag {header['tag']!r}, but tag is {tag!r}")


def _describe(spec: CacheSpec) -> dict[str, Any]:
    """All of a spec but its layout."""
    sizes = ("num_layers", "block_size", "num_heads", "head_dim")
    return {
        "format": str(spec.format),
        **{name: getattr(spec, name) for name in sizes},
        "value_dim": spec.head_dim if spec.value_dim is None else spec.value_dim,
    }


def _shapes(spec: CacheSpec, num_blocks: int) -> dict[str, tuple[int, ...]]:
    """Of the tensors that hold blocks: the staged arrays with blocks first, and rows as bytes."""
    sides = ["k", "v"][: len(spec._widths)]
    shapes = {}
    for name, array in zip(sides + [f"{x}_scales" for x in sides], staged_arrays(spec, num_blocks)):
        *outer, last = (size for axis, size in zip(array.axes, array.shape) if axis != ("P",))
        shapes[name] = num_blocks, *outer, last * array.dtype.itemsize
    return shapes


def _static_scales(cache: Cache) -> dict[str, np.ndarray]:
    scales = cache.scales if cache.spec._static else ()
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in scales):
        raise TypeError(f"{cache} is abstract, but its static scales are needed; pass a real cache")
    return {
        f"{side}_scales": np.array(x, order="C", ndmin=1).view(np.uint8)
        for side, x in zip("kv", scales)
    }
