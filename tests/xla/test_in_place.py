"""A donated step updates its caches where they are, and `assert_in_place` says when it does not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEEP_BARRIERS, MEMORIES, library_spec, outputs_of, random_values, start_program
from reference import Spec
from specs import KINDS

import jaxkv
from jaxkv.testing import assert_in_place

SPEC = Spec(L=3, S=16, H=8, D=128)
SLOTS, BLOCKS = np.arange(8, dtype=np.int32), np.arange(2, dtype=np.int32)


def allocate(spec=SPEC, memory="device"):
    return jaxkv.allocate(library_spec(spec), 256, memory=memory)


def write(cache, values):
    return jaxkv.store(cache, SLOTS, *values, layer=0)


def temporary_bytes(jitted, *args):
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.fixture
def values(rng):
    return random_values(rng, SPEC, SLOTS.shape)


@pytest.mark.parametrize("spec", [*KINDS, SPEC.but(layout="X_PACKED")], ids=str)
def test_a_step_over_layers_needs_no_cache_sized_temporary(rng, spec):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, slots, blocks, values):
        def layer(cache, index):
            cache = jaxkv.store(cache, slots, *values, layer=index)
            return cache, jaxkv.load(cache, slots, layer=index)

        cache = jaxkv.zero_blocks(jaxkv.copy_blocks(cache, blocks, blocks + 1), blocks)
        return jax.lax.scan(layer, cache, jnp.arange(3))

    cache = allocate(spec)
    args = cache, SLOTS, BLOCKS, random_values(rng, spec, SLOTS.shape)
    assert_in_place(step, *args)
    assert temporary_bytes(step, *args) < cache.arrays[0].nbytes / 4
    address = cache.arrays[0].unsafe_buffer_pointer()
    assert step(*args)[0].arrays[0].unsafe_buffer_pointer() == address


def test_an_offload_then_a_store(values):
    """The CPU back end may need a barrier between the read and the write, and must say so."""

    def step(cache, host, values, between):
        cache, host = between((cache, jaxkv.transfer_blocks(cache, host, BLOCKS, BLOCKS)))
        return write(cache, values), host

    def jitted(between):
        function = functools.partial(step, between=between)
        return jax.jit(function, donate_argnums=(0, 1), compiler_options=KEEP_BARRIERS)

    args = allocate(), allocate(memory="pinned_host"), values
    try:
        assert_in_place(jitted(lambda pair: pair), *args)
    except AssertionError as error:
        if jax.default_backend() != "cpu" or "barrier" not in str(error):
            raise
    assert_in_place(jitted(jax.lax.optimization_barrier), *args)


def test_with_transfers_needs_scratch_only_for_the_blocks_it_moves(values):
    @functools.partial(jax.jit, donate_argnums=(0, 1), compiler_options=KEEP_BARRIERS)
    def step(cache, host, values, blocks):
        moves = {"offload": (blocks, blocks), "restore": (blocks + 2, blocks + 2)}
        return jaxkv.with_transfers(lambda c: (write(c, values), None), cache, host, **moves)

    args = *(allocate(memory=memory) for memory in MEMORIES), values, BLOCKS
    assert_in_place(step, *args)
    assert temporary_bytes(step, *args) < 5 * library_spec(SPEC).bytes_per_block


def test_lists_and_ranks_are_updated_in_place():
    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(source, layers, ranks):
        layers = jaxkv.transfer_blocks(source, layers, BLOCKS, BLOCKS)
        return layers, jaxkv.scatter_heads(source, ranks, BLOCKS, BLOCKS)

    layers = [allocate(SPEC.but(L=None)) for _ in range(3)]
    assert_in_place(step, allocate(), layers, [allocate(SPEC.but(H=4)) for _ in range(2)])


@pytest.mark.parametrize(
    ("pairs", "disjoint", "limit"),
    [(512, False, 64 * 2**20), (2048, False, 2048 * 65536), (2048, True, 0)],
)
def test_a_copy_bounds_its_scratch(pairs, disjoint, limit):
    """At most 64 MiB or one layer's share, and none where the copy is disjoint."""
    pool = jax.ShapeDtypeStruct((32, 4096, 16, 8, 128), jnp.bfloat16)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def copy(keys, values, src, dst):
        cache = jaxkv.wrap(library_spec(SPEC.but(L=32)), keys, values)
        return jaxkv.copy_blocks(cache, src, dst, disjoint=disjoint)

    blocks = np.arange(pairs, dtype=np.int32)
    assert temporary_bytes(copy, pool, pool, blocks, blocks) <= limit + 2**16


def test_a_read_needs_no_donation():
    assert_in_place(jax.jit(lambda cache: jaxkv.load(cache, SLOTS, layer=0)), allocate())


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_missing_donation_is_named(values, memory):
    with pytest.raises(AssertionError, match="donat"):
        assert_in_place(jax.jit(write), allocate(memory=memory), values)


def test_a_cache_that_is_still_needed_after_a_write_is_caught(values):
    def step(cache, values):
        new = write(cache, values)
        slots = jaxkv.load(new, SLOTS, layer=0)[0][:, 0, 0].astype(jnp.int32)
        return new, jaxkv.load(cache, slots, layer=0)

    with pytest.raises(AssertionError, match="cop"):
        assert_in_place(jax.jit(step, donate_argnums=0), allocate(), values)


def test_layers_as_inputs_and_outputs_of_a_scan_are_caught(values):
    def step(cache, values):
        def layer(_, arrays):
            one = jaxkv.wrap(library_spec(SPEC.but(L=None)), *arrays)
            return None, jaxkv.store(one, SLOTS, *values).arrays

        return jaxkv.wrap(cache.spec, *jax.lax.scan(layer, None, cache.arrays)[1])

    with pytest.raises(AssertionError, match="scan"):
        assert_in_place(jax.jit(step, donate_argnums=0), allocate(), values)


def write_raw(arrays, values):
    return write(jaxkv.wrap(library_spec(SPEC), *arrays), values).arrays


def jit_of(library, function, donate):
    """Both libraries use JAX's private modules, so they may not import with the newest JAX."""
    if library == "equinox":
        equinox = pytest.importorskip("equinox", exc_type=ImportError)
        return equinox.filter_jit(function, donate="all" if donate else "none")
    module = jax if library == "jax" else pytest.importorskip(library, exc_type=ImportError)
    return module.jit(function, donate_argnums=0 if donate else ())


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # Equinox donates the values too.
@pytest.mark.parametrize("raw", [False, True], ids=["cache", "raw arrays"])
@pytest.mark.parametrize("library", ["jax", "equinox", "flax.nnx"])
def test_a_verdict_for_each_kind_of_jit_and_argument(values, library, raw):
    step, state = (write_raw, allocate().arrays) if raw else (write, allocate())
    assert_in_place(jit_of(library, step, donate=True), state, values)
    with pytest.raises(AssertionError, match="not donated"):
        assert_in_place(jit_of(library, step, donate=False), state, values)


def test_equinox_s_static_arguments_and_results(values):
    def step(arrays, values, name):
        return write_raw(arrays, values), name.upper()

    with pytest.raises(AssertionError, match="not donated"):
        assert_in_place(jit_of("equinox", step, donate=False), allocate().arrays, values, "a")


def test_raw_arrays_beside_a_cache_are_checked_too(values):
    def step(other, arrays, values):
        return jaxkv.zero_blocks(other, BLOCKS), write_raw(arrays, values)

    args = allocate(SPEC.but(L=2)), allocate().arrays, values
    assert_in_place(jax.jit(step, donate_argnums=(0, 1)), *args)
    with pytest.raises(AssertionError, match="not donated"):
        assert_in_place(jax.jit(step, donate_argnums=0), *args)


def test_raw_layers_as_inputs_and_outputs_of_a_scan_are_caught(values):
    def layer(arrays):
        return jaxkv.store(
            jaxkv.wrap(library_spec(SPEC.but(L=None)), *arrays), SLOTS, *values
        ).arrays

    step = jax.jit(functools.partial(jax.lax.map, layer), donate_argnums=0)
    with pytest.raises(AssertionError, match="scan"):
        assert_in_place(step, allocate().arrays)


def test_a_step_that_uses_no_cache_is_refused():
    with pytest.raises(ValueError, match="nothing to check"):
        assert_in_place(jax.jit(lambda arrays: arrays), allocate().arrays)


@pytest.mark.gpu
def test_a_host_pool_uses_no_device_memory():
    assert int(*outputs_of(start_program("host_pool_peak"))) < 2**24
