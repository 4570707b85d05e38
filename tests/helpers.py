"""Caches full of random bytes beside their reference twins, and comparisons of every byte."""

import functools
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
import reference
from reference import Spec, Twin

import jaxkv

MEMORIES = ("device", "pinned_host")
BARRIERS_HOLD = jax.default_backend() == "gpu" or jax.__version_info__ >= (0, 11)
"""Older CPU back ends drop a barrier before they decide what to copy."""
KEEP_BARRIERS = (
    {"xla_disable_hlo_passes": "cse_barrier_expander"} if jax.__version_info__ < (0, 11) else {}
)
"""Compiler options with which they keep it."""
PINS = jax.default_backend() == "gpu" or jax.__version__ != "0.10.0"
"""That CPU back end aborts if a pinned array is donated, so host arrays are so in type alone."""
_SHARDING = jax.device_put(0, jax.devices()[0]).sharding
needs_barriers = pytest.mark.skipif(not BARRIERS_HOLD, reason="needs a GPU or JAX 0.11")


def library_format(name):
    kind = reference.FORMATS[name]
    if name in jaxkv.formats.__all__:
        return getattr(jaxkv.formats, name)
    if isinstance(kind, reference.Scaled):
        return jaxkv.formats.Scaled(kind.dtype, kind.per, power_of_two=kind.power_of_two)
    return kind


def library_spec(spec: Spec):
    shared = {"block_size": spec.S, "num_layers": spec.L, "format": library_format(spec.format)}
    if spec.packed:
        return jaxkv.CacheSpec.latent(**shared)
    layout = getattr(jaxkv.layouts, spec.layout)
    return jaxkv.CacheSpec(
        num_heads=spec.H, head_dim=spec.D, value_dim=spec.value_dim, layout=layout, **shared
    )


def put(tree, memory="device"):
    tree = jax.device_put(tree, _SHARDING.with_memory_kind(memory))
    return tree if PINS or memory == "device" else jax.jit(lambda same: same)(tree)


def is_in(memory, array):
    return array.sharding.memory_kind == (memory if PINS else "device")


def random_bytes(rng, shape, dtype=np.uint8):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    words = rng.bit_generator.random_raw(size // 8 + 1)
    return words.view(np.uint8)[:size].view(dtype).reshape(shape)


def random_twin(rng, spec, num_blocks):
    """Random bytes everywhere, but static scales, and most block scales, are ordinary numbers.

    Twins of one shape get the same static scales, so that they can exchange blocks.
    """
    twin = Twin(spec, num_blocks)
    for array in twin.moving:
        array[...] = random_bytes(rng, array.shape, array.dtype)
    for side, scales in enumerate(twin.scales):
        if spec.static:
            scales[...] = np.random.default_rng(side).uniform(0.01, 0.2, scales.shape)
        elif spec.per == "block":
            ordinary = rng.random(scales.shape) < 0.8
            scales[ordinary] = np.exp2(rng.uniform(-16, 0, ordinary.sum()))
    return twin


def to_cache(twin, memory="device"):
    """A library cache with the twin's bytes."""
    scales = put(tuple(twin.scale_arrays()), memory) or None
    return jaxkv.wrap(library_spec(twin.spec), *put(twin.arrays(), memory), scales=scales)


def make(rng, spec, num_blocks, memory="device"):
    """A cache of random bytes and its twin."""
    twin = random_twin(rng, spec, num_blocks)
    return to_cache(twin, memory), twin


def random_values(rng, spec, shape, dtype=None):
    """`(key, value)` or `(key,)` for slots of `shape`, with magnitudes that differ by row.

    The default dtype is bfloat16 for a quantized cache, and otherwise the cache's own.
    """
    if dtype is None and not spec.quantized:
        return tuple(random_bytes(rng, (*shape, spec.H, w), spec.dtype) for w in spec.widths)
    magnitudes = np.exp2(rng.uniform(-6, 6, (*shape, spec.H, 1))).astype(np.float32)
    normal = (rng.standard_normal((*shape, spec.H, w), np.float32) for w in spec.widths)
    return tuple((x * magnitudes).astype(dtype or reference.BF16) for x in normal)


def distinct(rng, limit, count):
    """`count` different indices below `limit`, in random order."""
    return rng.permutation(limit)[:count].astype(np.int32)


def wild(rng, limit, count):
    """Like `distinct`, with five indices out of range mixed in."""
    outside = np.array([-1, -2, limit, 2**31 - 1, -(2**31)], np.int32)
    return rng.permutation(np.concatenate([distinct(rng, limit, count), outside]))


def stacked(trees):
    """One pytree of NumPy arrays with a leading axis over `trees`."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def row_of(tree, row):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[row], tree)


def assert_bytes(actual, expected):
    """Two pytrees of arrays have the same structure, shapes, dtypes and bytes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        a, b, name = np.asarray(a), np.asarray(b), f"array{jax.tree_util.keystr(path)}"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{name} is {a.dtype}{a.shape}"
        a, b = (np.atleast_1d(x).view(f"u{x.itemsize}") for x in (a, b))
        if not np.array_equal(a, b):
            wrong = np.argwhere(a != b)
            first = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{name} {a.shape} differs in {len(wrong)} elements; "
                f"{first} holds {a[first]:#x}, not {b[first]:#x}"
            )


def assert_same(actual, expected):
    """As `assert_bytes`, where `actual` may hold caches and `expected` their twins."""

    def of_cache(x):
        return {"arrays": x.arrays, "scales": x.scales} if is_cache(x) else x

    def of_twin(x):
        if not isinstance(x, Twin):
            return x
        return {"arrays": tuple(x.arrays()), "scales": tuple(x.scale_arrays())}

    assert_bytes(jax.tree.map(of_cache, actual, is_leaf=is_cache), jax.tree.map(of_twin, expected))


def is_cache(x):
    return isinstance(x, jaxkv.Cache)


def check(program, twins, *args, memories=None, jit=True, **options):
    """Runs `program(kv, *twins, *args)` with the library and the reference as `kv`, and compares.

    Each of `twins` is a twin or a list of them, and gets a donated cache in that one of `memories`.
    `options` go to `jax.jit`. Returns the library's result.
    """
    caches = [
        jax.tree.map(functools.partial(to_cache, memory=memory), twin)
        for twin, memory in zip(twins, memories or ["device"] * len(twins), strict=True)
    ]
    function = functools.partial(program, jaxkv)
    if jit:
        function = jax.jit(function, donate_argnums=range(len(twins)), **options)
    result = function(*caches, *args)
    assert_same(result, program(reference, *twins, *args))
    return result


def start_program(name, *args):
    """Starts `programs/<name>.py` in a process of its own."""
    path = pathlib.Path(__file__).parent / "programs" / f"{name}.py"
    command = [sys.executable, path, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outputs_of(*processes):
    """What the processes print. Each must succeed."""
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
    return [printed for printed, _ in outputs]
