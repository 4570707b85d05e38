"""`save_blocks` and `load_blocks`: every kind of cache, the stored format, and what goes wrong."""

import contextlib
import itertools
import json
import os
import pathlib
import runpy
import sys
import tracemalloc
import types
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import safetensors.numpy
from helpers import MEMORIES, assert_same, is_in, library_spec, make, random_twin, to_cache
from mesh_helpers import make_mesh, sharded
from reference import LAYOUTS, PACKED, Spec
from specs import fit, odd

import jaxkv
from jaxkv._moves import staging

SPEC = Spec("e4m3/head", L=2, S=2, H=4, D=4)
BLOCKS = [5, 0, 7, 5]
RECORDER = pathlib.Path(__file__).parents[1] / "data" / "record_blocks.py"
record_blocks = types.SimpleNamespace(**runpy.run_path(str(RECORDER)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompt.safetensors"


@pytest.fixture
def saved(rng, path):
    """A cache whose `BLOCKS` are in `path`, and the twin of the pool that they load as."""
    cache, twin = make(rng, SPEC, 8)
    jaxkv.save_blocks(path, cache, BLOCKS)
    return cache, picked(twin, BLOCKS)


def picked(twin, blocks, layout=None):
    """A twin with just those blocks."""
    result = reference.Twin(twin.spec.but(layout=layout or twin.spec.layout), len(blocks))
    if twin.spec.static:
        result.scales = twin.scales
    return reference.transfer_blocks(twin, result, blocks, np.arange(len(blocks)))


def layout_pairs():
    """Every layout as the writer's and as the reader's, with the kinds of format in turn."""
    formats = ["bf16", "e4m3/tensor", "int8/token", "e5m2/block", "int8/head", "e4m3/token/pow2"]
    names = list(LAYOUTS)
    for at, (format, first) in enumerate(zip(itertools.cycle(formats), names)):
        second = names[(at + 4) % len(names)]
        yield fit(odd(format, second)).but(layout=first), second


CASES = [
    *((fit(spec), layout) for spec, layout in layout_pairs()),
    (odd("f32", "HND", L=None, value_dim=6), "HEAD_MAJOR"),
    (odd("e4m3/tensor", L=None, value_dim=0), "HND"),
    (odd("int8/block", L=None), "PAGE_MAJOR"),
    (odd("NVFP4", "HND", value_dim=32), "HEAD_MAJOR"),
    (odd("NVFP4", "INTERLEAVED", D=16, L=None), "HND_INTERLEAVED"),
    *((odd(name, L=[2, None][at % 2]), "NHD") for at, name in enumerate(PACKED)),
]


@pytest.mark.parametrize(
    ("spec", "layout", "memory"),
    [(*case, memory) for case, memory in zip(CASES, itertools.cycle(MEMORIES))],
    ids=str,
)
def test_blocks_come_back_in_another_layout(rng, path, spec, layout, memory):
    cache, twin = make(rng, spec, 8, memory)
    jaxkv.save_blocks(path, cache, BLOCKS)
    like = to_cache(picked(twin, [0], layout), memory)
    pool = jaxkv.load_blocks(path, like)
    assert_same([pool, cache], [picked(twin, BLOCKS, layout), twin])
    assert pool.spec == like.spec and all(is_in("pinned_host", x) for x in pool.arrays)


def test_flat_arrays_with_padding(rng, path):
    spec, flat = Spec("uint8", S=2, H=2, D=4), rng.integers(256, size=(2, 8, 21), dtype=np.uint8)
    cache = jaxkv.wrap(library_spec(spec), *map(jnp.asarray, flat))
    jaxkv.save_blocks(path, cache, BLOCKS)
    arrays = jaxkv.load_blocks(path, cache).arrays
    np.testing.assert_array_equal(np.reshape(arrays, (2, 4, 16)), flat[:, BLOCKS, :16])


@pytest.mark.parametrize(
    ("mode", "axes", "memory", "set_mesh"),
    [
        ("Auto", {"head_axis": "model"}, "device", False),
        ("Explicit", {"head_axis": ("data", "model")}, "pinned_host", True),
        ("Explicit", {"head_axis": "model", "block_axis": "data"}, "device", False),
        ("Auto", {"block_axis": "data"}, "pinned_host", True),
    ],
)
def test_to_and_from_a_mesh(rng, path, mode, axes, memory, set_mesh):
    twin, mesh = random_twin(rng, SPEC, 8), make_mesh(mode, (2, 2))
    cache, unsharded = sharded(twin, mesh, memory, **axes), to_cache(twin)
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        jaxkv.save_blocks(path, cache, BLOCKS)
        whole = jaxkv.load_blocks(path, unsharded)
        jaxkv.save_blocks(path, whole, [3, 2, 1, 0])
        pool = jaxkv.load_blocks(path, cache)
    assert_same([whole, pool], [picked(twin, BLOCKS), picked(twin, BLOCKS[::-1])])
    empty = jaxkv.allocate_like(cache, 4, memory="pinned_host")
    for x, y in zip(jax.tree.leaves(pool), jax.tree.leaves(empty), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


def test_a_like_that_cannot_hold_the_file_is_refused(rng, path):
    twin = random_twin(rng, SPEC, 8)
    cache = to_cache(twin)
    jaxkv.save_blocks(path, cache, [0, 1, 2])
    with pytest.raises(ValueError, match="holds 3 blocks, which do not divide among like's 2"):
        jaxkv.load_blocks(path, sharded(twin, make_mesh(shape=(2, 1)), block_axis="data"))
    with pytest.raises(TypeError, match="its static scales are needed"):
        jaxkv.load_blocks(path, jax.eval_shape(lambda x: x, cache))


def test_a_loaded_pool_serves_a_donating_transfer(rng, path, saved):
    (cache, expected), twin = saved, random_twin(rng, SPEC, 8)
    transfer = jax.jit(jaxkv.transfer_blocks, donate_argnums=1)
    pool = jaxkv.load_blocks(path, cache)
    moves = np.array([[1, 2], [3, 0]], np.int32)
    result = transfer(pool, to_cache(twin), *moves)
    assert_same(result, reference.transfer_blocks(expected, twin, *moves))
    pool = transfer(result, pool, *moves)
    assert_same(pool, reference.transfer_blocks(twin, expected, *moves))


def test_blocks_go_in_chunks_and_numpy_holds_no_more_than_them(rng, path, monkeypatch):
    cache, twin = make(rng, Spec("bf16", "HND", S=16, H=4, D=256), 200)
    blocks, block_bytes = rng.permutation(200)[:101], cache.spec.bytes_per_block
    monkeypatch.setattr(staging, "CHUNK_BYTES", 4 * block_bytes)

    def peak_of(call, *args):
        call(*args)  # Compiling takes memory too.
        tracemalloc.start()
        try:
            return call(*args), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _, saving = peak_of(jaxkv.save_blocks, path, cache, blocks)
    pool, loading = peak_of(jaxkv.load_blocks, path, cache)
    assert_same(pool, picked(twin, blocks))
    copies = 1 if hasattr(safetensors, "TensorSpec") else 2  # Older writers copy their input.
    assert saving < (copies + 0.5) * 101 * block_bytes and loading < 1.5 * 101 * block_bytes


@pytest.mark.parametrize(
    "form", [tuple, jnp.array, lambda x: np.array(x, np.uint8), lambda x: np.reshape(x, (2, 2))]
)
def test_every_form_of_path_and_blocks(path, saved, form):
    cache, expected = saved
    jaxkv.save_blocks(str(path.with_name("ü")), cache, form(BLOCKS), tag="é\n")
    assert_same(jaxkv.load_blocks(os.fsencode(path.with_name("ü")), cache, tag="é\n"), expected)


@pytest.mark.parametrize("name", record_blocks.SPECS)
def test_files_of_version_1_open(name):
    twin = record_blocks.patterned(record_blocks.SPECS[name])
    pool = jaxkv.load_blocks(record_blocks.path_of(name), to_cache(twin), tag=record_blocks.TAG)
    assert_same(pool, picked(twin, record_blocks.BLOCKS))


def contents(path):
    with safetensors.safe_open(str(path), framework="np") as file:
        return safetensors.numpy.load_file(str(path)), file.metadata()


def test_the_file_is_as_the_manual_says(path, saved):
    (tensors, metadata), twin = contents(path), saved[1]
    codes = [np.moveaxis(x, 1, 0) for x in twin.codes]
    arrays = dict(zip(["k", "v", "k_scales", "v_scales"], codes + twin.scale_arrays()))
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name], array.view(np.uint8), strict=True)
    header = metadata.pop("header")
    assert metadata == {"jaxkv_blocks": "1", "header_crc32": str(zlib.crc32(header.encode()))}
    sizes = {"num_layers": 2, "block_size": 2, "num_heads": 4, "head_dim": 4, "value_dim": 4}
    assert json.loads(header) == {
        "spec": {"format": "Scaled(float8_e4m3fn, 'head')", **sizes},
        "num_blocks": 4,
        "tag": "",
        "crc32": {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()},
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "e5m2/head"}, "another format Scaled.float8_e4m3fn.*like has Scaled.*e5m2"),
        ({"format": "e4m3"}, "another format"),
        ({"L": None}, "another shape: num_layers 2, where like has None"),
        ({"S": 4, "D": 2}, "another shape: block_size 2, where like has 4"),
        ({"H": 2}, "another shape: num_heads"),
        ({"D": 8}, "another shape: head_dim"),
        ({"value_dim": 0}, "another shape: value_dim 4, where like has 0"),
    ],
)
def test_another_spec_is_refused(rng, path, saved, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxkv.load_blocks(path, make(rng, SPEC.but(**changes), 1)[0])


def test_another_tag_or_static_scale_is_refused(path, saved):
    cache, twin = saved
    with pytest.raises(ValueError, match="saved with tag '', but tag is 'new'"):
        jaxkv.load_blocks(path, cache, tag="new")
    twin.scales[1][1, 0, 0, 3] *= 2
    with pytest.raises(ValueError, match="other static scales than like has: v_scales"):
        jaxkv.load_blocks(path, to_cache(twin))


def test_a_cut_or_extended_file_is_refused(path, saved):
    whole = path.read_bytes()
    for size in (0, 5, 8, 9, 100, len(whole) - 100, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"too short, with {size} bytes"):
            jaxkv.load_blocks(path, saved[0])
    path.write_bytes(whole + b"\0")
    with pytest.raises(ValueError, match="is corrupted"):
        jaxkv.load_blocks(path, saved[0])


def test_a_flipped_bit_is_refused_wherever_it_is(path, saved):
    whole = path.read_bytes()
    payload = 8 + int.from_bytes(whole[:8], "little")
    for at in [*range(payload), *range(payload, len(whole), 29), len(whole) - 1]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        message = "checksum" if at >= payload else "corrupted|format version|not one that save"
        with pytest.raises(ValueError, match=message):
            jaxkv.load_blocks(path, saved[0])


def test_foreign_files_are_refused(path, saved):
    (tensors, metadata), cache = contents(path), saved[0]
    safetensors.numpy.save_file(tensors, str(path), metadata | {"jaxkv_blocks": "2"})
    with pytest.raises(ValueError, match="format version 2, and this jaxkv reads version 1"):
        jaxkv.load_blocks(path, cache)
    safetensors.numpy.save_file(tensors, str(path))
    with pytest.raises(ValueError, match="not one that save_blocks wrote"):
        jaxkv.load_blocks(path, cache)
    path.write_text("Some text that was never a cache.")
    with pytest.raises(ValueError, match="not a safetensors file"):
        jaxkv.load_blocks(path, cache)
    with pytest.raises(FileNotFoundError):
        jaxkv.load_blocks(path.with_name("missing"), cache)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(safetensors.SafetensorError("no space"), OSError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_save_that_fails_half_way_leaves_the_older_file(path, saved, monkeypatch, fault, raised):
    def write_half(tensors, name, metadata):
        with open(name, "wb") as file:
            file.write(safetensors.numpy.save(tensors, metadata)[:500])
        raise fault

    monkeypatch.setattr(safetensors.numpy, "save_file", write_half)
    for target in (path, path.with_name("new")):
        with pytest.raises(raised):
            jaxkv.save_blocks(target, saved[0], [1, 2, 3])
    assert list(path.parent.iterdir()) == [path]
    assert_same(jaxkv.load_blocks(path, saved[0]), saved[1])


def test_a_save_keeps_links_and_permissions(path, saved):
    link, ordinary = path.with_name("link"), path.with_name("ordinary")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    link.symlink_to(path)
    path.chmod(0o640)
    jaxkv.save_blocks(link, saved[0], BLOCKS, tag="new")
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_same(jaxkv.load_blocks(path, saved[0], tag="new"), saved[1])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"blocks": []}, ValueError, "at least one block"),
        ({"blocks": [0, -1]}, ValueError, "from 0 to 7, with no padding, got -1"),
        ({"blocks": [8]}, ValueError, "from 0 to 7"),
        ({"blocks": np.array([2**32])}, ValueError, "from 0 to 7, .* got 4294967296"),
        ({"blocks": [0.0]}, TypeError, "blocks must be integers"),
        ({"blocks": {0, 1}}, TypeError, "blocks must be an array or a list, got set"),
        ({"cache": []}, TypeError, "cache must be a jaxkv.Cache"),
        ({"tag": 1}, TypeError, "tag must be a string"),
        ({"path": None}, TypeError, "path must be a string or a Path"),
        ({"path": "."}, OSError, "not a regular file"),
        ({"path": "missing/file"}, FileNotFoundError, "missing/file"),
    ],
)
def test_a_bad_save_is_refused_and_writes_nothing(
    path, saved, monkeypatch, changes, error, message
):
    monkeypatch.chdir(path.parent)
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        jaxkv.save_blocks(**{"path": path, "cache": saved[0], "blocks": BLOCKS} | changes)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_cache_split_by_layers_is_refused(rng, path):
    twin, place = random_twin(rng, Spec(L=4), 2), jax.NamedSharding(make_mesh(), jax.P("model"))
    cache = jaxkv.wrap(library_spec(twin.spec), *jax.device_put(twin.arrays(), place))
    with pytest.raises(ValueError, match="split by heads or blocks alone"):
        jaxkv.save_blocks(path, cache, [0])


@pytest.mark.parametrize("call", [lambda *args: jaxkv.save_blocks(*args, [0]), jaxkv.load_blocks])
def test_both_calls_need_the_extra_and_no_jit(path, saved, monkeypatch, call):
    with pytest.raises(ValueError, match="call it outside jit"):
        jax.jit(lambda cache: call(path, cache))(saved[0])
    monkeypatch.setitem(sys.modules, "safetensors", None)
    monkeypatch.delitem(sys.modules, "safetensors.numpy")
    with pytest.raises(ImportError, match=r"pip install 'jaxkv\[files\]'"):
        call(path, saved[0])
