"""Sharded caches give the same bytes, with no collective and no copy."""

import functools
import types

import jax
import numpy as np
import pytest
import reference
from helpers import (
    MEMORIES,
    assert_bytes,
    assert_same,
    is_in,
    library_format,
    library_spec,
    make,
    random_twin,
    random_values,
    wild,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_helpers import COLLECTIVES, make_mesh, sharded
from reference import LAYOUTS, Spec, Twin

import jaxkv
from jaxkv._tokens.plan import MAX_UNINDEXED
from jaxkv._xla import unstable
from jaxkv.testing import assert_in_place

MODES = ["shard_map", "Explicit", "Auto"]
FORMATS = ["bf16", "int8/token", "e4m3/head", "e4m3/block", "e5m2/tensor"]
BASE = Spec(L=2, S=16, H=8, D=16)
HEADS = P(None, "model")


def check_sharded(program, mode, twins, values, memories=None, mesh=None, in_place=True):
    """`program(kv, caches, values)` gives new caches, and rows of tokens with a head axis."""
    mesh = mesh or make_mesh(mode)
    memories = memories or ["device"] * len(twins)
    caches = [sharded(twin, mesh, memory) for twin, memory in zip(twins, memories, strict=True)]
    placed = jax.device_put(values, NamedSharding(mesh, HEADS))
    function = functools.partial(program, jaxkv)
    if mode == "shard_map":
        specs = [jaxkv.partition_specs(cache, head_axis="model") for cache in caches], HEADS
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs)
    shardings = [leaf.sharding for leaf in jax.tree.leaves(caches)]
    with jax.set_mesh(mesh):
        jitted = jax.jit(function, donate_argnums=0)
        compiled = jitted.lower(caches, placed).compile()
        assert not COLLECTIVES.search(compiled.as_text())
        if in_place:
            assert_in_place(jitted, caches, placed)
        result = compiled(caches, placed)
    assert_same(result, program(reference, twins, values))
    for leaf, before in zip(jax.tree.leaves(result[0]), shardings, strict=True):
        assert leaf.sharding.shard_shape(leaf.shape) == before.shard_shape(leaf.shape)


def check_one_cache(rng, mode, spec, mesh=None, tokens=20):
    slots = wild(rng, 9 * spec.S, tokens)

    def program(kv, caches, values):
        cache = kv.store(caches[0], slots, *values, layer=1)
        cache = kv.zero_blocks(kv.copy_blocks(cache, [0, 1, -1], [1, 2, 3]), [4])
        if spec.per != "block":
            cache = kv.copy_tokens(cache, [3, 90], [100, 5], disjoint=True)
            cache = kv.store_raw(cache, slots, *kv.load_raw(cache, slots, layer=1), layer=0)
        return [cache], kv.load(cache, slots, layer=1)

    values = random_values(rng, spec, slots.shape)
    check_sharded(program, mode, [random_twin(rng, spec, 9)], values, mesh=mesh)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("layout", "format"), [*zip(LAYOUTS, FORMATS * 2, strict=False), ("HND", "NVFP4")]
)
def test_stores_loads_and_copies(rng, layout, format, mode):
    check_one_cache(rng, mode, BASE.but(layout=layout, format=format))


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_that_looks_for_overlap(rng, small_stages, mode):
    check_one_cache(rng, mode, BASE.but(format="int8/token", L=3))


@pytest.mark.parametrize("mode", MODES)
def test_a_per_block_store_that_needs_an_index(rng, mode):
    check_one_cache(rng, mode, BASE.but(format="e4m3/block", S=64), tokens=MAX_UNINDEXED + 1)


@pytest.mark.parametrize("mode", MODES)
def test_heads_split_along_one_of_two_mesh_axes(rng, mode):
    check_one_cache(rng, mode, BASE.but(format="int8/token"), make_mesh(mode, (2, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_mesh_of_one_gpu(rng, mode):
    check_one_cache(rng, mode, BASE, make_mesh(mode, (1, 1), "gpu"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", [*FORMATS[:4], "NVFP4"])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_transfers_with_a_host_pool(rng, backend, format, mode):
    spec, slots = BASE.but(format=format), wild(rng, 9 * 16, 20)

    def program(kv, caches, values):
        def step(cache):
            return kv.store(cache, slots, *values, layer=0), None

        cache, host = caches
        cache = kv.transfer_blocks(host, cache, [0, 10], [8, 2], layer=1)
        moves = {"offload": ([8, 1], [3, 4]), "restore": ([3, 5], [0, 6])}
        cache, host, _ = kv.with_transfers(step, cache, host, **moves)
        return [cache, kv.transfer_blocks(cache, host, [7, -1], [9, 1])], ()

    twins = [random_twin(rng, spec, 9), random_twin(rng, spec.but(layout="PAGE_MAJOR"), 11)]
    mesh = make_mesh(mode, (1, 4) if backend == "cpu" else (1, 1), backend)
    values = random_values(rng, spec, slots.shape)
    check_sharded(program, mode, twins, values, MEMORIES, mesh, jax.__version_info__ >= (0, 11))


def test_a_step_s_replicated_values_stay_replicated(rng):
    mesh, twins = make_mesh(), [random_twin(rng, BASE, 3) for _ in MEMORIES]
    caches = [sharded(twin, mesh, memory) for twin, memory in zip(twins, MEMORIES, strict=True)]

    def step(cache, x):
        return cache, x + jax.lax.psum(jax.lax.axis_index("model"), "model")

    spec = [jaxkv.partition_specs(cache, head_axis="model") for cache in caches]
    program = functools.partial(jaxkv.with_transfers, step, offload=([0], [1]))
    program = jax.shard_map(program, mesh=mesh, in_specs=(*spec, P()), out_specs=(*spec, P()))
    result = jax.jit(program)(*caches, np.int32(10))
    assert_same(result, (twins[0], reference.transfer_blocks(*twins, [0], [1]), np.int32(16)))


def test_a_step_may_return_an_unreduced_sum(rng):
    mesh, twins = make_mesh("Explicit"), [random_twin(rng, BASE, 3) for _ in MEMORIES]
    caches = [sharded(twin, mesh, memory) for twin, memory in zip(twins, MEMORIES, strict=True)]

    def step(cache, x):
        return cache, jax.numpy.einsum("ij,kj->ik", x, x, out_sharding=P(unreduced={"model"}))

    @jax.jit
    def program(cache, host, x):
        _, host, out = jaxkv.with_transfers(step, cache, host, x, offload=([0], [1]))
        return host, jax.reshard(out, P())

    x = np.arange(16, dtype=np.float32).reshape(2, 8)
    with jax.set_mesh(mesh):
        result = program(*caches, jax.device_put(x, P(None, "model")))
    assert_same(result, (reference.transfer_blocks(*twins, [0], [1]), x @ x.T))


@pytest.mark.parametrize("mode", MODES)
def test_a_list_of_layers_to_a_stacked_pool(rng, mode):
    def program(kv, caches, _):
        *layers, pool = caches
        return [*layers, kv.transfer_tokens(layers, pool, [0, 17], [40, 3])], ()

    specs = [BASE.but(L=None), BASE.but(L=None), BASE.but(layout="HND")]
    check_sharded(program, mode, [random_twin(rng, spec, 3) for spec in specs], ())


def test_inside_shard_map_ranks_share_each_device_s_own_heads(rng):
    mesh, twin = make_mesh(shape=(1, 2)), random_twin(rng, BASE, 3)
    ranks = [random_twin(rng, BASE.but(H=4), 3) for _ in range(2)]
    cache, *parts = (sharded(x, mesh) for x in (twin, *ranks))

    def program(cache, parts):
        parts = jaxkv.scatter_heads(cache, parts, [2], [0])
        return jaxkv.gather_heads(parts, cache, [0], [1]), parts

    spec = jaxkv.partition_specs(cache, head_axis="model")
    specs = spec, [spec, spec]
    program = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=specs, out_specs=specs))
    assert not COLLECTIVES.search(program.lower(cache, parts).compile().as_text())
    for rank, heads in zip(ranks, ([0, 1, 4, 5], [2, 3, 6, 7]), strict=True):
        for source, target in zip(twin.moving, rank.moving, strict=True):
            target[:, 0] = source[:, 2][:, :, heads]
    assert_same(program(cache, parts), (reference.copy_blocks(twin, [2], [1]), ranks))


@pytest.mark.parametrize("mode", MODES[1:])
def test_eagerly(rng, mode):
    twin, slots = random_twin(rng, BASE, 3), wild(rng, 48, 6)
    values = random_values(rng, BASE, slots.shape)
    cache = jaxkv.store(sharded(twin, make_mesh(mode)), slots, *values, layer=1)
    assert_same(cache, reference.store(twin, slots, *values, layer=1))
    assert cache.arrays[0].addressable_data(0).shape == (2, 3, 16, 2, 16)


@pytest.mark.parametrize("mode", MODES[1:])
def test_convert_keeps_the_heads_apart(rng, mode):
    twin, mesh = random_twin(rng, BASE, 3), make_mesh(mode)
    options = {"format": library_format("int8/token"), "layout": jaxkv.layouts.HND}
    cache = sharded(twin, mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda c: jaxkv.convert(c, **options)).lower(cache).compile()
        result = compiled(cache)
    assert not COLLECTIVES.search(compiled.as_text())
    assert_same(result, reference.convert(twin, BASE.but(format="int8/token", layout="HND")))


@pytest.mark.parametrize(
    "spec",
    [BASE.but(format="int8/token", layout="HEAD_MAJOR"), Spec("DSV4_584", L=2)],
    ids=str,
)
def test_a_cache_split_by_blocks_takes_local_ids(rng, spec):
    mesh, heads = make_mesh(shape=(2, 2)), None if spec.packed else "model"
    axes = {"block_axis": "data", "head_axis": heads}
    twin = random_twin(rng, spec, 6)
    cache, local_slots = sharded(twin, mesh, **axes), 3 * spec.S
    slots = np.concatenate([wild(rng, local_slots, 5) for _ in range(2)])
    values = random_values(rng, spec, slots.shape)

    def step(cache, slots, values):
        assert cache.num_blocks == 3
        return jaxkv.copy_blocks(jaxkv.store(cache, slots, *values, layer=1), [0], [2])

    specs = jaxkv.partition_specs(cache, **axes)
    in_specs = specs, P("data"), P("data", heads)
    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=specs))
    result = step(cache, slots, values)
    inside = (slots >= 0) & (slots < local_slots)
    reference.store(
        twin, np.where(inside, slots + np.repeat([0, local_slots], 10), -1), *values, layer=1
    )
    assert_same(result, reference.copy_blocks(twin, [0, 3], [2, 5]))


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize(("layout", "format"), list(zip(LAYOUTS, FORMATS[1:] * 3, strict=False)))
def test_each_shard_is_a_cache_of_its_heads_and_blocks(layout, format, memory):
    spec, mesh = BASE.but(layout=layout, format=format), make_mesh(shape=(2, 4))
    axes = {"head_axis": "model", "block_axis": "data"}
    cache = jaxkv.allocate(library_spec(spec), 6, memory=memory, mesh=mesh, **axes)
    assert_same(jax.tree.map(lambda x: x.addressable_data(7), cache), Twin(spec.but(H=2), 3))
    assert is_in(memory, cache.arrays[0])
    specs = jax.tree.leaves(jaxkv.partition_specs(cache, **axes))
    for leaf, partition in zip(jax.tree.leaves(cache), specs, strict=True):
        expected = NamedSharding(mesh, partition, memory_kind=leaf.sharding.memory_kind)
        assert leaf.sharding.is_equivalent_to(expected, leaf.ndim)


def test_allocate_like_keeps_the_sharding(rng):
    twin = random_twin(rng, BASE.but(format="e4m3/head"), 3)
    cache = sharded(twin, make_mesh())
    like = jaxkv.allocate_like(cache, 5, memory="pinned_host", layout=jaxkv.layouts.HEAD_MAJOR)
    assert like.arrays[0].addressable_data(0).shape == (2, 2, 5, 16, 16)
    assert_bytes(like.scales, tuple(twin.scale_arrays()))


def test_heads_that_the_mesh_does_not_divide_are_refused():
    with pytest.raises(ValueError, match=r"6.*4|4.*6"):
        jaxkv.allocate(library_spec(Spec(H=6)), 2, mesh=make_mesh(), head_axis="model")


def test_a_cache_split_by_blocks_is_refused_outside_shard_map(rng):
    cache = sharded(random_twin(rng, BASE, 4), make_mesh("Explicit"), block_axis="model")
    with pytest.raises(ValueError, match="shard_map"):
        jaxkv.load(cache, [0], layer=0)


@pytest.mark.parametrize("data", ["Explicit", "shard_map"])
@pytest.mark.parametrize("model", [AxisType.Auto, AxisType.Explicit])
def test_an_auto_axis_beside_another_kind_is_refused(rng, model, data):
    kind = AxisType.Explicit if data == "Explicit" else model
    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind, model), devices=jax.devices("cpu"))
    twin, program = random_twin(rng, BASE, 4), functools.partial(jaxkv.zero_blocks, blocks=[1])
    cache = sharded(twin, mesh)
    if data == "shard_map":
        program = jax.shard_map(program, in_specs=P(), out_specs=P(), axis_names={"data"})
    with jax.set_mesh(mesh):
        if model == AxisType.Auto:
            with pytest.raises(ValueError, match="make them Explicit"):
                jax.jit(program).trace(cache)
            return
        if data == "shard_map" and (0, 10, 1) <= jax.__version_info__ < (0, 11, 2):
            pytest.skip("this JAX gathers the operands of a shard_map that names only some axes")
        compiled = jax.jit(program).lower(cache).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    assert_same(compiled(cache), reference.zero_blocks(twin, [1]))


def test_vmap_over_an_axis_that_the_mesh_splits_is_refused(rng):
    mesh = make_mesh("Explicit", (2, 4))
    cache = sharded(random_twin(rng, BASE, 2), mesh)
    slots = jax.device_put(np.zeros((2, 3), np.int32), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="axis that a mesh splits"):
        jax.vmap(lambda row: jaxkv.load(cache, row, layer=0))(slots)


def test_a_mesh_that_is_unknown_while_tracing_is_refused(rng):
    cache, sharding = make(rng, BASE, 4)[0], NamedSharding(make_mesh(), P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), cache)
    program = jax.jit(lambda cache: jaxkv.zero_blocks(cache, [0]), out_shardings=sharding)
    with pytest.raises(ValueError, match=r"4 devices.*jax.set_mesh"):
        program.lower(shapes)


def test_a_jax_that_hides_its_device_count_is_not_taken_for_one_device():
    ctx = types.SimpleNamespace(module_context=types.SimpleNamespace(axis_context=object()))
    with pytest.raises(AttributeError, match="num_devices"):
        unstable.num_devices(ctx)


@pytest.mark.parametrize("mode", MODES)
def test_assert_in_place_knows_raw_arrays_that_are_sharded(rng, mode):
    def step(arrays):
        spec = library_spec(BASE.but(H=arrays[0].shape[3]))
        return jaxkv.zero_blocks(jaxkv.wrap(spec, *arrays), [0]).arrays

    mesh, heads = make_mesh(mode), P(None, None, None, "model")
    arrays = sharded(random_twin(rng, BASE, 9), mesh).arrays
    if mode == "shard_map":
        step = jax.shard_map(step, in_specs=heads, out_specs=heads)
    with jax.set_mesh(mesh):
        assert_in_place(jax.jit(step, donate_argnums=0), arrays)
        with pytest.raises(AssertionError, match="not donated"):
            assert_in_place(jax.jit(step), arrays)


def test_assert_in_place_catches_a_gathered_cache(rng):
    mesh = make_mesh()
    cache = sharded(random_twin(rng, BASE, 9), mesh)
    gather = jax.jit(lambda cache: cache.arrays[0], out_shardings=NamedSharding(mesh, P()))
    with pytest.raises(AssertionError, match="gather"):
        assert_in_place(gather, cache)


@pytest.mark.parametrize("format", ["int8/token", "e4m3/head"])
@pytest.mark.parametrize("mode", ["Explicit", "Auto"])
def test_allocate_under_jit_keeps_its_sharding(mode, format):
    mesh, spec = make_mesh(mode), library_spec(BASE.but(format=format))
    allocate = functools.partial(jaxkv.allocate, spec, 8, mesh=mesh, head_axis="model")
    with jax.set_mesh(mesh):
        assert shard_shapes(jax.jit(allocate)()) == shard_shapes(allocate())


@pytest.mark.parametrize("change", [{"format": np.float32}, {"layout": jaxkv.layouts.HND}], ids=str)
def test_convert_under_jit_with_no_mesh_set(rng, change):
    cache = sharded(random_twin(rng, BASE, 4), make_mesh("Explicit"))
    convert = functools.partial(jaxkv.convert, **change)
    compiled = jax.jit(convert).lower(cache).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    assert shard_shapes(compiled(cache)) == shard_shapes(convert(cache))


def shard_shapes(cache):
    return [leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(cache)]
