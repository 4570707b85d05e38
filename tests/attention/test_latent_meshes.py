"""A latent cache is replicated, and each device attends with its own query heads."""

import itertools

import jax
import numpy as np
import pytest
import reference
from attention_helpers import BASE, ON_GPU, assert_close, make_batch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from latent_helpers import latent, make_selection, mla
from mesh_helpers import COLLECTIVES, make_mesh
from reference import BF16, F32
from reference.attention import sparse_attend

import jaxkv
from jaxkv import sparse

MODES = ["Explicit", "Auto", "shard_map"]
CALLS = ["decode", "flat", "sparse", "sparse K/V"]


def compile_on(mesh, function, arguments, specs):
    """Returns the results, after a look for collectives."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    arguments = jax.device_put(jax.device_get(arguments), shardings)
    compiled = jax.jit(function).lower(*arguments).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    return compiled(*arguments)


@pytest.mark.parametrize(
    ("mode", "kind", "backend", "shape"),
    [
        *itertools.product(MODES, CALLS, ["cpu"], [(1, 4), (2, 2)]),
        *[("Auto", "decode", "gpu", (1, 1)), ("Explicit", "sparse", "gpu", (1, 1))] * ON_GPU,
    ],
    ids=str,
)
def test_split_query_heads_need_no_collective(rng, mode, backend, shape, kind):
    spec = latent("DSV32_656" if kind == "flat" else "bf16", S=16, L=2)
    if kind.startswith("sparse"):
        spec = BASE.but(format="e4m3/token", H=4, L=2) if "K/V" in kind else spec
        attend, inputs = sparse.attend, make_selection(rng, spec, (2, 3), K=40, heads=8)
    else:
        T = [0, 9, 2] if kind == "flat" else 1
        attend, inputs = jaxkv.attend, make_batch(rng, spec, [0, 37, 100], T, group=8)
    query, cache, *indices = inputs.arguments()
    traced = {"layer": np.int32(1), "sinks": rng.normal(size=8).astype(F32)}
    expected = inputs.expected(return_lse=True, **traced, **mla(spec))
    if kind == "flat":
        traced["query_starts"] = inputs.starts

    def function(query, cache, indices, traced):
        return attend(query, cache, *indices, return_lse=True, **traced, **mla(spec))

    mesh = make_mesh(mode.replace("shard_map", "Explicit"), shape, backend)
    by_head = P(*[None] * (query.ndim - 2), "model")
    of_cache = jaxkv.partition_specs(cache, head_axis="model" if spec.H > 1 else None)
    specs = by_head, of_cache, P(), dict.fromkeys(traced, P()) | {"sinks": P("model")}
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=by_head)
    output, lse = compile_on(mesh, function, (query, cache, indices, traced), specs)
    assert_close(output, expected[0])
    np.testing.assert_allclose(lse, expected[1], atol=1e-2)
    for x in (output, lse):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, by_head), x.ndim)


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_whole_layer_with_a_window_and_a_selection(rng, mode):
    """A store, both kinds of attention and their merge, with sinks that are a constant."""
    batch, options = make_batch(rng, latent("DSV4_584", S=16), [40, 9], group=8), mla(latent())
    query, cache, tables, lengths = batch.arguments()
    rows, sinks = rng.normal(size=(2, 1, 512)).astype(BF16), rng.normal(size=8).astype(F32)
    chosen = np.array([[[3, 20, -1]], [[0, 1, 2]]], np.int32)

    def layer(cache, query, rows, tables, lengths, chosen):
        cache = jaxkv.store(cache, jaxkv.slots_for(tables, lengths[:, None] - 1, 16), rows)
        shared = options | {"return_lse": True}
        near = jaxkv.attend(query, cache, tables, lengths, window=4, sinks=sinks, **shared)
        far = sparse.attend(query, cache, jaxkv.slots_for(tables, chosen, 16), **shared)
        return jaxkv.merge_attention(near, far)[0]

    mesh, by_head = make_mesh(mode), P(None, None, "model")
    arguments, specs = (cache, query, rows, tables, lengths, chosen), (P(), by_head, *[P()] * 4)
    with jax.set_mesh(mesh):
        output = compile_on(mesh, layer, arguments, specs)
    reference.store(batch.twin, reference.slots_for(tables, lengths[:, None] - 1, 16), rows)
    seen = np.concatenate([chosen, lengths[:, None, None] - np.arange(1, 5)], -1)
    slots = reference.slots_for(tables, seen, 16)
    assert_close(output, sparse_attend(query, batch.twin, slots, sinks=sinks, **options))
    assert output.sharding.is_equivalent_to(NamedSharding(mesh, by_head), 4)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("heads", [1, 6])
def test_a_replicated_query_need_not_divide_over_the_mesh(rng, mode, heads):
    selection = make_selection(rng, latent(S=16), K=20, heads=heads)

    def function(*arguments):
        return sparse.attend(*arguments, **mla(latent()))

    output = compile_on(make_mesh(mode), function, selection.arguments(), P())
    assert_close(output, selection.expected(**mla(latent())))


@pytest.mark.parametrize("tokens", [(), (1,), (6, 1), (1, 2, 3), (2, 1, 3)], ids=str)
def test_any_leading_axes_keep_the_heads_split(rng, tokens):
    selection, mesh = make_selection(rng, latent(S=16), tokens, 20, 4), make_mesh("Explicit")
    by_head = P(*[None] * len(tokens), "model")

    def function(*arguments):
        return sparse.attend(*arguments, return_lse=True, **mla(latent()))

    output, lse = compile_on(mesh, function, selection.arguments(), (by_head, P(), P()))
    assert_close(output, selection.expected(**mla(latent())))
    assert lse.sharding.is_equivalent_to(NamedSharding(mesh, by_head), lse.ndim)


def test_each_device_attends_to_its_own_slots_and_heads(rng):
    selections = [make_selection(rng, latent(S=16), K=20, heads=4) for _ in range(2)]
    arguments = jax.tree.map(lambda *xs: np.concatenate(xs), *(x.arguments() for x in selections))
    mesh, specs = make_mesh("Auto", (2, 2)), (P("data", "model"), P("data"), P("data"))

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[0])
    def function(*arguments):
        return sparse.attend(*arguments, **mla(latent()))

    expected = np.concatenate([x.expected(**mla(latent())) for x in selections])
    assert_close(compile_on(mesh, function, arguments, specs), expected)
