"""Describing, allocating and wrapping caches."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import (
    MEMORIES,
    assert_bytes,
    assert_same,
    is_in,
    library_spec,
    make,
    put,
    random_bytes,
    random_twin,
    random_values,
    to_cache,
    wild,
)
from reference import PACKED, Spec, Twin
from specs import KINDS, ODD

import jaxkv


def test_a_spec_is_a_frozen_value():
    spec = jaxkv.CacheSpec(block_size=4, num_heads=3, head_dim=16)
    same = library_spec(Spec("bf16", "NHD"))
    assert spec == same
    assert hash(spec) == hash(same)
    assert spec != library_spec(Spec("bf16", "HND"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.block_size = 8


def test_a_latent_spec_has_one_head_and_no_value():
    spec = jaxkv.CacheSpec.latent(block_size=4, format=jnp.bfloat16, width=576, num_layers=2)
    assert_same(jaxkv.allocate(spec, 3), Twin(Spec(H=1, D=576, value_dim=0, L=2), 3))


@pytest.mark.parametrize("spec", ODD, ids=str)
def test_shapes_and_bytes_per_block(spec):
    twin = Twin(spec, 7)
    arrays = twin.arrays() + ([] if spec.static else twin.scale_arrays())
    assert library_spec(spec).bytes_per_block * 7 == sum(array.nbytes for array in arrays)
    cache = jaxkv.allocate(library_spec(spec), 7, memory="pinned_host")
    assert_same(cache, twin)
    assert (cache.spec, cache.num_blocks) == (library_spec(spec), 7)


@pytest.mark.parametrize(
    ("format", "block_size", "page_bytes"),
    [
        ("DSV4_584", 64, 37440),
        ("DSV4_584", 129, 75456),
        ("DSV4_528", 64, 33792),
        ("DSV4_528", 129, 68608),
        ("DSV41_528", 129, 129 * 528),
        ("DSV41_288", 129, 129 * 288),
    ],
)
def test_pages_are_padded(format, block_size, page_bytes):
    assert library_spec(Spec(format, S=block_size)).bytes_per_block == page_bytes


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_allocate_gives_zeros_that_can_be_donated(spec, memory):
    cache = jaxkv.allocate(library_spec(spec), 5, memory=memory)
    assert all(is_in(memory, array) for array in cache.arrays)
    cleared = jax.jit(lambda c: jaxkv.zero_blocks(c, [0]), donate_argnums=0)(cache)
    assert_same(cleared, Twin(spec, 5))


@pytest.mark.parametrize(
    ("format", "layers", "shape"),
    [("int8/tensor", None, ()), ("int8/tensor", 2, (2,)), ("e4m3/head", 2, (2, 3))],
)
def test_static_scales_are_broadcast(format, layers, shape):
    key = np.arange(1, 1 + np.prod(shape[-1:]), dtype=np.float32).reshape(shape[-1:])
    cache = jaxkv.allocate(library_spec(Spec(format, L=layers)), 2, scales=(key, 0.5))
    assert_bytes(cache.scales, (np.broadcast_to(key, shape), np.full(shape, 0.5, np.float32)))


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("layout", [None, "PAGE_MAJOR"])
def test_allocate_like_keeps_the_spec_and_static_scales(rng, layout, memory):
    cache, twin = make(rng, Spec("e4m3/head", "HND", L=2), 3)
    expected = Twin(twin.spec.but(layout=layout or "HND"), 8)
    expected.scales = twin.scales
    like = jaxkv.allocate_like(
        cache, 8, memory=memory, layout=layout and getattr(jaxkv.layouts, layout)
    )
    assert is_in(memory, like.arrays[0])
    move = jax.jit(lambda a, b: (a, jaxkv.transfer_blocks(a, b, [-1], [0])), donate_argnums=(0, 1))
    assert_same(move(cache, like), (twin, expected))


def test_a_host_pool_too_large_to_pin_says_so():
    spec = jaxkv.CacheSpec(block_size=1, num_heads=1024, head_dim=1024)
    with pytest.raises((MemoryError, ValueError), match="pin"):
        jaxkv.allocate(spec, 2**30, memory="pinned_host")


@pytest.mark.parametrize("memory", MEMORIES)
def test_wrap_copies_nothing(rng, memory):
    twin = random_twin(rng, Spec("int8/token"), 3)
    arrays, scales = put((twin.arrays(), tuple(twin.scale_arrays())), memory)
    cache = jaxkv.wrap(library_spec(twin.spec), *arrays, scales=scales)
    for held, given in zip(cache.arrays + cache.scales, (*arrays, *scales), strict=True):
        assert held is given


@pytest.mark.parametrize(
    ("spec", "padding"),
    [
        (Spec(L=2), 0),
        (Spec(L=2), 5),
        (Spec(S=1, H=8, D=128), 64),
        (Spec("int8/token", L=2), 3),
        (Spec("e4m3/block", value_dim=6), 16),
        (Spec("NVFP4", L=2), 4),
        (Spec("NVFP4", D=64), 8),
        *(zip((Spec(name, L=2) for name in PACKED), itertools.cycle([576, 1, 2, 3, 16, 7]))),
    ],
    ids=str,
)
def test_padding_of_flat_arrays_is_never_touched(rng, spec, padding):
    twin, other = random_twin(rng, spec, 7), random_twin(rng, spec, 7)
    outer = (spec.L, 7) if spec.L else (7,)
    pad = random_bytes(rng, (*outer, padding), twin.arrays()[0].dtype)

    def padded():
        return tuple(np.concatenate([x.reshape(*outer, -1), pad], -1) for x in twin.arrays())

    def program(kv, cache, other, slots, values):
        layer = 1 if spec.L else None
        cache = kv.store(cache, slots, *values, layer=layer)
        cache = kv.zero_blocks(kv.copy_blocks(cache, [0, 1], [1, 6]), [2])
        other = kv.transfer_blocks(cache, other, [6, 3], [0, 1])
        cache = kv.transfer_blocks(other, cache, [5], [4])
        return cache, other, kv.load(cache, slots, layer=layer)

    scales = put(tuple(twin.scale_arrays())) or None
    cache = jaxkv.wrap(library_spec(spec), *put(padded()), scales=scales)
    slots = wild(rng, twin.num_slots, 6)
    values = random_values(rng, spec, slots.shape)
    cache, *rest = jax.jit(program, static_argnums=0)(jaxkv, cache, to_cache(other), slots, values)
    assert_same(rest, list(program(reference, twin, other, slots, values)[1:]))
    assert_bytes((cache.arrays, cache.scales), (padded(), tuple(twin.scale_arrays())))


def test_a_cache_is_a_pytree_of_its_arrays_then_its_scales(rng):
    cache, twin = make(rng, Spec("int8/token"), 3)
    assert_bytes(jax.tree.leaves(cache), twin.arrays() + twin.scale_arrays())
    assert jax.tree.map(lambda x: x[:2], jax.device_get(cache)).num_blocks == 2


def test_build_info():
    info = jaxkv.build_info()
    assert info["version"] == jaxkv.__version__
    assert "cpu" in info["backends"]
    assert info["ffi_version"]
    assert bool(info["cuda_architectures"]) == ("cuda" in info["backends"])
    assert "cuda" in info["backends"] or jax.default_backend() == "cpu"


def test_wrap_refuses_arrays_that_jax_would_copy_between_memories():
    spec, zeros = library_spec(Spec("f32")), Twin(Spec("f32"), 2).arrays()[0]
    host = put(zeros, "pinned_host")
    with pytest.raises(ValueError, match="one memory"):
        jaxkv.wrap(spec, put(zeros), host)
    pinned = host.sharding.with_memory_kind("pinned_host")
    made = jax.make_array_from_callback(zeros.shape, pinned, lambda _: zeros)
    if jax.typeof(made) != jax.typeof(host):
        with pytest.raises(ValueError, match="type says device"):
            jaxkv.wrap(spec, made, made)


def test_a_step_with_committed_arguments_compiles_once():
    step = jax.jit(jaxkv.zero_blocks, donate_argnums=0)
    cache, blocks = jaxkv.allocate(library_spec(Spec("e4m3/tensor")), 2), put(np.arange(1))
    before = step._cache_size()
    step(step(cache, blocks), blocks)
    assert step._cache_size() == before + 1


def test_allocate_under_a_mesh_replicates():
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        for memory in MEMORIES:
            cache = jaxkv.allocate(library_spec(Spec("e4m3/tensor")), 2, memory=memory)
            assert [len(x.devices()) for x in jax.tree.leaves(cache)] == [2] * 4


def test_a_plain_spec_differs_from_a_scaled_one_of_its_codes():
    plain, scaled = (library_spec(Spec(name)) for name in ("int8", "int8/token"))
    assert plain != scaled and scaled != plain
