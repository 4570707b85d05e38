"""`select` under JAX's transformations and on meshes, its choice of kernel, and what it refuses."""

import functools
import pathlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bytes, library_spec, to_cache
from indexer_helpers import keys_of, make_batch
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P
from mesh_helpers import COLLECTIVES, make_mesh
from reference import BF16, E4M3, E5M2, F16, F32, Spec, Twin
from reference import indexer as model

import jaxkv
from jaxkv import sparse

K = 8
select = functools.partial(sparse.select, k=K)


def test_arguments_of_any_type_in_strict_modes(rng):
    batch = make_batch(rng, heads=4)
    query, weights, cache, tables, counts = batch.arguments()
    batch.tables = tables.astype(np.int64)
    batch.tables[3, 2] += 2**32
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = select(query, weights.astype(BF16), cache, batch.tables, counts.tolist())
    assert_bytes(actual, batch.expected(K))


@pytest.mark.parametrize(
    ("B", "T", "M", "k"), [(0, 1, 3, 2), (2, 0, 3, 2), (2, 1, 0, 2), (2, 1, 3, 0)]
)
def test_empty_calls(rng, B, T, M, k):
    query, weights, cache, tables, counts = make_batch(rng, heads=4).arguments()
    actual = sparse.select(query[:B, :T], weights[:B, :T], cache, tables[:B, :M], counts[:B, :T], k)
    assert_bytes(actual, np.full((B, T, k), -1, np.int32))


def test_a_flat_batch_without_sequences(rng):
    query, weights, cache, tables, counts = make_batch(rng, None, [9], [3], heads=4).arguments()
    actual = select(query, weights, cache, tables[:0], counts, query_starts=[0])
    assert_bytes(actual, np.full((3, K), -1, np.int32))


@pytest.mark.parametrize("over", [jax.lax.map, lambda f, xs: jax.vmap(f)(xs)], ids=["scan", "vmap"])
@pytest.mark.parametrize("T", [2, [0, 1, 3, 2]], ids=str)
def test_traced_layers(rng, over, T):
    batch = make_batch(rng, keys_of(L=3), T=T, heads=4)
    layers = np.array([2, -1, 0, 3], np.int32)

    def program(layers, *arguments):
        return over(lambda x: select(*arguments, layer=x, query_starts=batch.starts), layers)

    expected = np.stack([batch.expected(K, layer=layer) for layer in layers])
    assert_bytes(jax.jit(program)(layers, *batch.arguments()), expected)


def test_vmap_over_queries_shares_the_cache(rng):
    batch = make_batch(rng, heads=4)
    query, weights, tables, counts = (
        x.reshape(2, 2, *x.shape[1:])
        for x in (batch.query, batch.weights, batch.tables, batch.counts)
    )
    arguments = query, weights, to_cache(batch.twin), tables, counts
    mapped = jax.jit(jax.vmap(select, (0, 0, None, 0, 0)))
    assert_bytes(mapped(*arguments).reshape(4, 1, K), batch.expected(K))
    assert "while" not in mapped.lower(*arguments).as_text()


def test_a_step_stores_and_selects_in_place(rng):
    batch = make_batch(rng, lengths=[300, 37], heads=4)
    query, weights, cache, tables, counts = batch.arguments()
    batch.weights[...], keys = 1, 8 * query[:, :, :1].astype(BF16)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache):
        cache = jaxkv.store(cache, jaxkv.slots_for(tables, counts - 1, 16), keys)
        return cache, sparse.select(query, weights, cache, tables, counts, 1)

    jaxkv.testing.assert_in_place(step, cache)
    assert step(cache)[1].ravel().tolist() == [299, 36]


def test_a_cache_in_host_memory(rng):
    batch = make_batch(rng, heads=4)
    cache = to_cache(batch.twin, memory="pinned_host")
    actual = select(batch.query, batch.weights, cache, batch.tables, batch.counts)
    assert_bytes(actual, batch.expected(K))


def test_positions_have_no_gradient(rng):
    batch = make_batch(rng, keys_of("bf16"), heads=4, dtype=BF16)
    query, weights, *rest = batch.arguments()
    gradient = jax.grad(lambda x: x.sum() * select(query, x, *rest).max())(weights)
    assert (gradient == batch.expected(K).max()).all()


def test_checkify_reports_what_is_out_of_range(rng):
    batch = make_batch(rng, keys_of(L=2), T=[0, 1, 3, 2], heads=4)
    names = "query", "weights", "cache", "block_tables", "counts"
    given = dict(zip(names, batch.arguments()), layer=1, query_starts=batch.starts)
    checked = jax.jit(checkify.checkify(select))
    error, actual = checked(**given)
    assert error.get() is None
    assert_bytes(actual, batch.expected(K, layer=1))
    for name in ("block_tables", "counts", "layer", "query_starts"):
        assert name in checked(**given | {name: given[name] + 99})[0].get()


@pytest.mark.parametrize("mode", ["Auto", "Explicit"])
@pytest.mark.parametrize("split", [P(), P("model"), P(None, None, "model")], ids=str)
def test_meshes_give_every_device_the_whole_choice(rng, mode, split):
    batch = make_batch(rng, heads=4)
    scores = rng.standard_normal((4, 2, 40), F32)

    def program(scores, *arguments):
        return sparse.top_k(scores, K), select(*arguments)

    arguments = jax.device_get((scores, *batch.arguments()))
    with jax.set_mesh(make_mesh(mode)):
        arguments = jax.device_put(arguments, (split, split, split, P(), P(), P()))
        compiled = jax.jit(program).lower(*arguments).compile()
        assert_bytes(compiled(*arguments), (model.top_k(scores, K), batch.expected(K)))
    assert any(split) or not COLLECTIVES.search(compiled.as_text())


def test_each_device_selects_from_its_own_blocks(rng):
    batches = [make_batch(rng, None, lengths, heads=4) for lengths in ([200, 7], [7, 200])]
    arguments = jax.tree.map(lambda *xs: np.concatenate(xs), *(x.arguments() for x in batches))
    mesh, rows = make_mesh(shape=(2, 1)), P("data")
    function = jax.jit(jax.shard_map(select, mesh=mesh, in_specs=rows, out_specs=rows))
    assert_bytes(function(*arguments), np.concatenate([x.expected(K) for x in batches]))
    assert not COLLECTIVES.search(function.lower(*arguments).compile().as_text())


def traced(spec, tokens=1, heads=64, dtype=E4M3, table_width=4):
    types = jax.ShapeDtypeStruct
    return jax.jit(select).trace(
        types((1, tokens, heads, spec.D), dtype),
        types((1, tokens, heads), F32),
        jax.eval_shape(lambda: jaxkv.allocate(library_spec(spec), 2)),
        types((1, table_width), jnp.int32),
        types((1, tokens), jnp.int32),
    )


@pytest.mark.parametrize(("tokens", "entries"), [(16384, 2**17), (5000, 2**20), (3, 2**26)])
def test_scratch_stays_under_512_mib(tokens, entries):
    program = traced(keys_of(S=64), tokens, table_width=entries // 64).lower().compile()
    assert 2**27 < program.memory_analysis().temp_size_in_bytes < 2**29


def test_a_row_that_scratch_cannot_hold_is_refused():
    with pytest.raises(ValueError, match=r"block_tables has room .* narrow it"):
        traced(keys_of(S=64), table_width=2**20 + 1)


@pytest.mark.parametrize(
    ("spec", "changes", "argument"),
    [
        (keys_of(S=1), {}, None),
        (keys_of("INDEX_FP4"), {"dtype": F16, "heads": 3, "tokens": 4096}, None),
        (keys_of("bf16", D=64), {"dtype": BF16}, None),
        (keys_of(), {"dtype": F32}, "query"),
        (keys_of(), {"heads": 65}, "query"),
        (keys_of("bf16"), {"dtype": F16}, "query"),
        (keys_of("e5m2"), {}, "format"),
        (keys_of("bf16", D=48), {}, "width"),
        (keys_of("bf16", layout="X_PACKED"), {}, "layout"),
    ],
    ids=str,
)
def test_a_call_without_tensor_cores_warns_for_a_gpu(monkeypatch, spec, changes, argument):
    monkeypatch.setattr("jaxkv._xla.native.require_cuda", lambda devices: None)  # Nothing is run.
    with warnings.catch_warnings(record=True, action="always") as caught:
        traced(spec, **changes).lower(lowering_platforms=("cpu",))
        assert not caught
        text = traced(spec, **changes).lower(lowering_platforms=("cuda",)).as_text()
    assert ("@jaxkv_select" in text) == (argument is None)
    assert [x.category for x in caught] == [jaxkv.SlowPathWarning] * (argument is not None)
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "indexer.md").read_text()
    for warning in caught:
        (need,) = re.findall("That kernel needs (.*)", str(warning.message))
        assert f"`{argument}`" in need and need in manual


FLAT = {"query": np.zeros((4, 4, 128), BF16), "weights": np.zeros((4, 4)), "counts": [1] * 4}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (FLAT, ValueError, "or pass query_starts"),
        ({"query_starts": np.arange(5)}, ValueError, "leave out query_starts"),
        (FLAT | {"query_starts": np.arange(4)}, ValueError, "query_starts must be .5."),
        ({"query": np.zeros((4, 1, 4, 64), BF16)}, ValueError, "query must be .B, T, Hi, 128."),
        ({"query": np.zeros((4, 1, 0, 128), BF16)}, ValueError, "at least one head"),
        ({"query": np.zeros((4, 1, 4, 128), E5M2)}, TypeError, "query"),
        ({"weights": np.zeros(4)}, ValueError, "weights must be .4, 1, 4."),
        ({"weights": np.zeros((4, 1, 4), bool)}, TypeError, "weights"),
        ({"block_tables": np.zeros((3, 3), np.int32)}, ValueError, "block_tables must be .4, M."),
        ({"block_tables": np.zeros((4, 3))}, TypeError, "block_tables"),
        ({"counts": [1] * 4}, ValueError, "counts must be .4, 1."),
        ({"k": -1}, ValueError, "k must be"),
        ({"layer": 0}, ValueError, "no layer axis"),
        ({"cache": keys_of(L=2)}, ValueError, "layer is required"),
        ({"cache": Spec(H=1, D=128)}, ValueError, "CacheSpec.latent"),
        ({"cache": keys_of("uint8")}, TypeError, "uint8"),
        ({"cache": keys_of("DSV32_656")}, TypeError, "INDEX_"),
    ],
)
def test_refusals(rng, changes, error, words):
    names = "query", "weights", "cache", "block_tables", "counts"
    arguments = dict(zip(names, make_batch(rng, heads=4).arguments())) | changes
    if "cache" in changes:
        arguments["cache"] = to_cache(Twin(changes["cache"], 2))
    with pytest.raises(error, match=words):
        select(**arguments)
