"""Wrapped arrays with merged or split axes keep their shape, and work in every call."""

import functools
import pickle
import re

import jax
import numpy as np
import pytest
import reference
from attention_helpers import assert_close, make_batch
from helpers import (
    assert_bytes,
    assert_same,
    library_spec,
    put,
    random_twin,
    random_values,
    row_of,
    stacked,
    to_cache,
    wild,
)
from indexer_helpers import keys_of
from indexer_helpers import make_batch as make_indexer_batch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_helpers import COLLECTIVES, make_mesh
from reference import Spec, Twin
from reference import sparse as model
from sparse_helpers import assert_same_results, random_hot, random_indices

import jaxkv
from jaxkv import pages, sparse
from jaxkv.testing import assert_in_place

FUSED = Spec("bf16", "INTERLEAVED", S=4, H=8, D=16)
LATENT = Spec(S=4, H=1, D=576, value_dim=0)
PLAIN = Spec(S=4, H=8, D=16)

# In a shape, -1 is the axis that holds the blocks.
ENGINES = [
    (FUSED, (-1, 4, 8, 2, 16)),
    (FUSED.but(format="e4m3/head", L=2), (2, -1, 4, 4, 4, 16)),
    (FUSED.but(L=2), (2, -1, 4, 4, 2, 32)),
    (PLAIN.but(format="int8/token"), (-1, 8, 16)),
    (PLAIN.but(L=2), (2, -1, 8, 16)),
    (LATENT, (-1, 4, 576)),
    (LATENT.but(L=2), (2, -1, 4, 576)),
    (LATENT.but(D=640), (-1, 2, 2, 640)),
    (LATENT.but(D=640, L=2), (2, -1, 2, 2, 640)),
]
OTHERS = [
    (PLAIN.but(L=2, format="e4m3/block"), (-1, 4, 8, 16)),
    (PLAIN.but(layout="HEAD_MAJOR"), (-1, 4, 16)),
    (PLAIN.but(layout="PAGE_MAJOR", L=2), (-1, 2, 2, 512)),
    (PLAIN.but(layout="X_PACKED", L=1), (-1, 8, 64)),
    (PLAIN.but(D=80), (-1, 4, 5, 128)),
    (LATENT, (-1, 576)),
    (Spec("DSV32_656", L=2), (2, -1, 4, 1, 656)),
    (Spec("INDEX_FP8"), (-1, 132)),
    (Spec("DSV41_288"), (-1, 4, 1, 288)),
    (Spec("DSV41_528"), (-1, 528)),
    (FUSED.but(format="NVFP4", D=32), (-1, 4, 8, 2, 16)),
    (PLAIN.but(format="NVFP4", D=32, L=2), (2, -1, 8, 16)),
]


def cases(*pairs):
    return pytest.mark.parametrize(("spec", "shape"), pairs, ids=str)


def reshaped(twin, shape, place=put):
    arrays = place([x.reshape(shape) for x in twin.arrays()])
    return jaxkv.wrap(library_spec(twin.spec), *arrays, scales=place(twin.scale_arrays()) or None)


def on_mesh(twin, shape, mesh, **axes):
    cache = reshaped(twin, shape, list)
    specs = jaxkv.partition_specs(cache, **axes)
    return jax.device_put(cache, jax.tree.map(lambda x: NamedSharding(mesh, x), specs)), specs


def assert_holds(cache, twin, shape):
    assert (cache.spec, cache.num_blocks) == (library_spec(twin.spec), twin.num_blocks)
    assert_bytes(cache.arrays, tuple(x.reshape(shape) for x in twin.arrays()))
    assert_bytes(cache.scales, tuple(twin.scale_arrays()))


def layer_of(spec):
    return spec.L and spec.L - 1


@cases(*ENGINES, *OTHERS)
def test_stores_loads_and_moves_in_place(rng, spec, shape):
    def program(kv, cache, host, slots, values):
        cache = kv.store(cache, slots, *values, layer=layer_of(spec))
        cache = kv.zero_blocks(kv.copy_blocks(cache, [0, 1], [1, 6]), [2])
        cache = kv.transfer_blocks(host, cache, [5], [4])
        return cache, kv.load(cache, slots, layer=layer_of(spec))

    twin, other = random_twin(rng, spec, 7), random_twin(rng, spec, 6)
    slots = wild(rng, twin.num_slots, 6)
    rest = slots, random_values(rng, spec, slots.shape)
    arguments = reshaped(twin, shape), to_cache(other, "pinned_host"), *rest
    step = jax.jit(functools.partial(program, jaxkv), donate_argnums=0)
    pool = "x".join(map(str, arguments[0].arrays[0].shape))
    assert not re.search(
        rf"stablehlo\.\w*(reshape|bitcast).*<{pool}x", step.lower(*arguments).as_text()
    )
    assert_in_place(step, *arguments)
    cache, loaded = step(*arguments)
    assert_same(loaded, program(reference, twin, other, *rest)[1])
    assert_holds(cache, twin, shape)


@cases(ENGINES[1], ENGINES[3], ENGINES[8], OTHERS[6])
def test_attention(rng, spec, shape):
    batch = make_batch(rng, spec, lengths=(0, 1, 37), T=[0, 1, 5], group=2)
    cache, options = reshaped(batch.twin, shape), {"layer": layer_of(spec)}
    if spec.value_dim == 0:
        options |= {"value_dim": 512, "scale": 0.05}
    expected = batch.expected(**options)
    arguments = batch.query, cache, batch.tables, batch.lengths
    assert_close(jaxkv.attend(*arguments, query_starts=batch.starts, **options), expected)
    assert_close(sparse.attend(batch.query[-1], cache, batch.slots(2), **options), expected[-1])


def test_select(rng):
    batch = make_indexer_batch(rng, keys_of(), lengths=(1, 37), heads=4)
    cache = reshaped(batch.twin, (-1, 16, 132))
    chosen = sparse.select(batch.query, batch.weights, cache, batch.tables, batch.counts, 8)
    assert_bytes(chosen, batch.expected(8))


def test_swap_in_and_overlap_with_a_reshaped_host_pool(rng):
    spec, shape = ENGINES[7]
    twin, host_twin = random_twin(rng, spec, 6), random_twin(rng, spec, 8)
    host = reshaped(host_twin, (-1, 640), functools.partial(put, memory="pinned_host"))
    hot = random_hot(rng, 2, 9, 30, pool=twin.num_slots)
    rest = random_indices(rng, 30, 2, 4), np.array([30, 25]), random_indices(rng, 32, 2, 30)
    cache, *results = sparse.swap_in(host, reshaped(twin, shape), hot, *rest)
    assert_same_results(results, model.swap_in(host_twin, twin, hot, *rest)[1:])

    def program(kv, cache, host):
        moves = {"offload": ([1], [7]), "restore": ([3], [0])}
        return kv.with_transfers(
            lambda x: (kv.copy_tokens(x, [9], [5]), None), cache, host, **moves
        )

    cache, host, _ = jax.jit(functools.partial(program, jaxkv), donate_argnums=(0, 1))(cache, host)
    program(reference, twin, host_twin)
    assert_holds(cache, twin, shape)
    assert_holds(host, host_twin, (-1, 640))


def test_extend_copies_a_shared_block(rng):
    spec, shape = ENGINES[0]
    twin = random_twin(rng, spec, 3)
    state, cache, _ = pages.extend(pages.create(3, 4, 2, 8), reshaped(twin, shape), [2, 0])
    state, cache, _ = pages.extend(pages.fork(state, [0], [1]), cache, [0, 1])
    (source, _), (target, _) = state.tables.tolist()
    assert source != target
    assert_holds(cache, reference.copy_blocks(twin, [source], [target]), shape)


@pytest.mark.parametrize("mode", [None, "Explicit"])
def test_new_caches_have_the_layout_s_shape(rng, tmp_path, mode):
    spec, shape = ENGINES[1]
    twin = random_twin(rng, spec, 3)
    cache = reshaped(twin, shape)
    if mode:
        cache, _ = on_mesh(twin, shape, make_mesh(mode), head_axis="model")
    empty = Twin(spec, 5)
    empty.scales = twin.scales
    jaxkv.save_blocks(tmp_path / "blocks", cache, [0, 1, 2])
    made = (
        jaxkv.allocate_like(cache, 5),
        jaxkv.convert(cache),
        jaxkv.load_blocks(tmp_path / "blocks", cache),
    )
    assert_same(made, (empty, twin, twin))
    for array in (x.arrays[0] for x in made):
        assert array.sharding.shard_shape(array.shape)[3] == (4 if mode else 16)


@pytest.mark.parametrize("transform", ["scan", "vmap"])
@cases(ENGINES[2], ENGINES[4])
def test_layers_can_be_mapped_over(rng, spec, shape, transform):
    twin, slots = Twin(spec, 3), wild(rng, 12, 4)  # No NaN, whose bits XLA's `scan` may change.
    rows = rng.standard_normal((2, 2, len(slots), spec.H, spec.D)).astype(reference.BF16)
    values = list(map(tuple, rows))

    def write(cache, values):
        return jaxkv.store(cache, slots, *values)

    arguments = reshaped(twin, shape), stacked(values)
    if transform == "scan":
        cache = jax.lax.scan(lambda _, x: (None, write(*x)), None, arguments)[1]
    else:
        cache = jax.vmap(write)(*arguments)
    for layer in range(2):
        reference.store(twin, slots, *values[layer], layer=layer)
    assert_holds(cache, twin, shape)


def test_vmap_over_caches_whose_layers_are_merged(rng):
    spec, shape = OTHERS[0]
    twins = [random_twin(rng, spec, 3) for _ in range(2)]
    caches = stacked([reshaped(twin, shape) for twin in twins])
    caches = jax.vmap(jaxkv.zero_blocks)(caches, np.array([[0], [2]]))
    for row, twin in enumerate(twins):
        assert_holds(row_of(caches, row), reference.zero_blocks(twin, [2 * row]), shape)


@pytest.mark.parametrize("mode", ["shard_map", "Explicit", "Auto"])
@cases(ENGINES[0], ENGINES[1], ENGINES[3], (PLAIN, (-1, 4, 128)), OTHERS[1])
def test_heads_are_split_with_no_collective(rng, spec, shape, mode):
    batch = make_batch(rng, spec, lengths=(1, 9), group=2)
    twin, layer, slots = batch.twin, layer_of(spec), batch.slots(1)[-2:, None]
    values = [rng.standard_normal((2, 1, 8, 16)).astype(reference.BF16) for _ in "kv"]

    def step(cache, query, values):
        cache = jaxkv.store(cache, slots, *values, layer=layer)
        return cache, jaxkv.attend(query, cache, batch.tables, batch.lengths, layer=layer)

    mesh, heads = make_mesh(mode), P(None, None, "model")
    cache, specs = on_mesh(twin, shape, mesh, head_axis="model")
    if mode == "shard_map":
        step = jax.shard_map(step, in_specs=(specs, heads, heads), out_specs=(specs, heads))
    with jax.set_mesh(mesh):
        arguments = cache, *jax.device_put((batch.query, values), heads)
        compiled = jax.jit(step, donate_argnums=0).lower(*arguments).compile()
        cache, output = compiled(*arguments)
    assert not COLLECTIVES.search(compiled.as_text())
    assert_holds(cache, reference.store(twin, slots, *values, layer=layer), shape)
    assert_close(output, batch.expected(layer=layer))


def test_blocks_are_split_and_a_shard_can_be_wrapped_again(rng):
    spec, shape = ENGINES[3]
    twin, mesh = random_twin(rng, spec, 4), make_mesh(shape=(2, 4))
    cache, specs = on_mesh(twin, shape, mesh, head_axis="model", block_axis="data")

    def step(cache):
        cache = jaxkv.wrap(library_spec(spec.but(H=2)), *cache.arrays, scales=cache.scales)
        return jaxkv.zero_blocks(cache, [1])

    cache = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=specs))(cache)
    assert_holds(cache, reference.zero_blocks(twin, [1, 3]), shape)


@pytest.mark.parametrize("mode", ["shard_map", "Explicit", "Auto"])
@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        (PLAIN.but(H=2), (-1, 4, 32), "into whole heads|cuts through its heads.*divides 2"),
        (PLAIN.but(layout="KV_FIRST"), (2, -1, 512), "only an axis that starts with the heads"),
    ],
)
def test_a_split_that_is_not_by_whole_heads_is_refused(spec, shape, message, mode):
    mesh, last = make_mesh(mode), P(None, None, "model")
    cache = jax.device_put(reshaped(Twin(spec, 4), shape, list), NamedSharding(mesh, last))
    step = functools.partial(jaxkv.zero_blocks, blocks=[0])
    if mode == "shard_map":
        step = jax.shard_map(step, in_specs=last, out_specs=last)
    with jax.set_mesh(mesh), pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.jit(step)(cache)


def test_partition_specs_names_the_shape_that_can_be_split():
    with pytest.raises(ValueError, match=r"head_axis.*wrap them as \[P, S, H, D\]"):
        jaxkv.partition_specs(reshaped(Twin(PLAIN, 3), (-1, 32, 16)), head_axis="model")
    with pytest.raises(ValueError, match=r"block_axis.*wrap them as \[L, P, S, H, D\]"):
        jaxkv.partition_specs(reshaped(Twin(PLAIN.but(L=2), 3), (-1, 4, 8, 16)), block_axis="data")


def test_a_wide_row_is_padding_and_not_more_blocks():
    cache = reshaped(Twin(PLAIN, 6), (3, 1024))
    assert cache.num_blocks == 3


def test_keys_and_values_may_differ_in_shape(rng):
    twin = random_twin(rng, PLAIN.but(value_dim=8), 3)
    keys, values = twin.arrays()
    cache = jaxkv.wrap(library_spec(twin.spec), keys, values.reshape(3, 32, 8))
    assert_same(jaxkv.load(cache, [11, 2]), reference.load(twin, [11, 2]))
    with pytest.raises(ValueError, match="head_axis"):
        jaxkv.partition_specs(cache, head_axis="model")


def test_export_and_pickle(rng):
    spec, shape = ENGINES[1]
    twin = random_twin(rng, spec, 3)
    cache = pickle.loads(pickle.dumps(reshaped(twin, shape)))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxkv_move")]
    step = jax.jit(functools.partial(jaxkv.zero_blocks, blocks=[1]))
    data = jax.export.export(step, disabled_checks=allowed)(cache).serialize()
    result = jax.export.deserialize(data).call(cache)
    assert_holds(result, reference.zero_blocks(twin, [1]), shape)


@pytest.mark.parametrize("mode", ["Explicit", "Auto"])
def test_a_transfer_between_shapes_that_group_their_heads_differently(rng, mode):
    spec, shape = ENGINES[1]
    source, target = random_twin(rng, spec, 3), random_twin(rng, spec.but(layout="HND"), 3)
    mesh, merged = make_mesh(mode), (2, -1, 512)
    # `[L, P, n]` is padded only in `NHD`; here its last axis starts with the heads.
    caches = [on_mesh(*x, mesh, head_axis="model")[0] for x in ((source, shape), (target, merged))]
    with jax.set_mesh(mesh):
        move = jax.jit(functools.partial(jaxkv.transfer_blocks, src_blocks=[2], dst_blocks=[0]))
        compiled = move.lower(*caches).compile()
        assert not COLLECTIVES.search(compiled.as_text())
        assert_holds(compiled(*caches), reference.transfer_blocks(source, target, [2], [0]), merged)
