"""Each device attends with its own heads. Meshes of several devices are of CPUs."""

import jax
import numpy as np
import pytest
import reference
from attention_helpers import BASE, assert_close, make_batch, random_trees
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_helpers import COLLECTIVES
from reference import F32
from reference import attention as model

import jaxkv

MESHES = [("cpu", 2), ("cpu", 4), *[("gpu", 1)] * (jax.default_backend() == "gpu")]


def mesh_of(backend, size, kind, name="heads"):
    return jax.make_mesh((size,), (name,), (kind,), devices=jax.devices(backend)[:size])


@pytest.mark.parametrize(("backend", "size"), MESHES)
@pytest.mark.parametrize("mode", ["explicit", "auto", "shard_map"])
@pytest.mark.parametrize(("format", "T"), [("int8/head", 1), ("e4m3/token", [0, 30, 4])], ids=str)
def test_head_sharded_caches_need_no_collective(rng, backend, size, mode, format, T):
    batch = make_batch(rng, BASE.but(format=format, H=4, L=2), lengths=[0, 37, 600], T=T)
    query, cache, tables, lengths = jax.device_get(batch.arguments())
    options = {"layer": np.int32(1), "sinks": rng.normal(size=12).astype(F32)}
    if np.ndim(T):
        options |= {"mask": random_trees(rng, T, 8), "window": np.int32(20)}
    expected = batch.expected(return_lse=True, **options)
    options["query_starts"] = batch.starts

    def function(query, cache, tables, lengths, options):
        return jaxkv.attend(query, cache, tables, lengths, return_lse=True, **options)

    mesh = mesh_of(backend, size, AxisType.Auto if mode == "auto" else AxisType.Explicit)
    by_head = P(*[None] * (query.ndim - 2), "heads")
    of_options = jax.tree.map(lambda _: P(), options) | {"sinks": P("heads")}
    specs = by_head, jaxkv.partition_specs(cache, head_axis="heads"), P(), P(), of_options
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    arguments = jax.device_put((query, cache, tables, lengths, options), shardings)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=by_head)
    compiled = jax.jit(function).lower(*arguments).compile()
    output, lse = compiled(*arguments)
    assert_close(output, expected[0])
    np.testing.assert_allclose(lse, expected[1], atol=1e-3)
    assert all(x.sharding.is_equivalent_to(shardings[0], x.ndim) for x in (output, lse))
    assert not COLLECTIVES.search(compiled.as_text())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_whole_ragged_layer_on_a_mesh(rng, kind):
    batch = make_batch(rng, BASE.but(H=4), lengths=[40, 9], T=[5, 1], group=2, padding=2)
    query, cache, tables, lengths = jax.device_get(batch.arguments())
    key, sinks = np.nan_to_num(query[:, :4]), rng.normal(size=8).astype(F32)
    reference.store(
        batch.twin, model.ragged_tokens(tables, lengths, batch.starts, 16, 8)[2], key, key
    )

    def layer(cache, query, key, tables, lengths, starts):
        slots = jaxkv.ragged_tokens(tables, lengths, starts, 16, len(query)).slots
        cache = jaxkv.store(cache, slots, key, key)
        options = {"query_starts": starts, "sinks": sinks, "return_lse": True}
        return jaxkv.merge_attention(jaxkv.attend(query, cache, tables, lengths, **options))[0]

    with jax.set_mesh(mesh_of("cpu", 4, kind)):
        specs = jaxkv.partition_specs(cache, head_axis="heads"), *[P(None, "heads")] * 2, *[P()] * 3
        arguments = jax.device_put((cache, query, key, tables, lengths, batch.starts), specs)
        compiled = jax.jit(layer).lower(*arguments).compile()
        assert_close(compiled(*arguments), batch.expected(sinks=sinks))
    assert not COLLECTIVES.search(compiled.as_text())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_more_devices_than_kv_heads(rng, kind):
    """The cache is replicated, while projections split the queries and cut K's heads in two."""
    batch = make_batch(rng, lengths=[5, 37], group=4)
    query, cache, tables, lengths = batch.arguments()
    slots, key = np.asarray(jaxkv.slots_for(tables, lengths[:, None] - 1, 16)), query[:, :, :2]
    reference.store(batch.twin, slots, key, key)

    def step(cache, query, flat):
        rows = flat.reshape(key.shape)
        return jaxkv.attend(query, jaxkv.store(cache, slots, rows, rows), tables, lengths)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])):
        split = P(None, None, "x")
        specs = P(), split, split if kind == AxisType.Auto else P()
        arguments = jax.device_get(cache), query, key.reshape(2, 1, -1)
        assert_close(jax.jit(step)(*jax.device_put(arguments, specs)), batch.expected())


def test_each_device_attends_to_its_own_blocks(rng):
    batches = [make_batch(rng, lengths=lengths) for lengths in ([600, 7], [7, 600])]
    arguments = jax.tree.map(lambda *xs: np.concatenate(xs), *(x.arguments() for x in batches))
    mesh = mesh_of("cpu", 2, AxisType.Auto, "rows")
    function = jax.shard_map(jaxkv.attend, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    assert_close(jax.jit(function)(*arguments), np.concatenate([x.expected() for x in batches]))
