"""`attend` under JAX's transformations, its choice of kernel, and what it refuses."""

import functools
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_helpers import (
    BASE,
    assert_close,
    each_kernel,
    make_batch,
    random_trees,
)
from helpers import assert_bytes, to_cache
from jax.experimental import checkify
from reference import BF16, F16, F32, Twin

import jaxkv
from jaxkv._attention import kernels


def test_indices_of_any_integer_type(rng):
    batch = make_batch(rng)
    query, cache, tables, lengths = batch.arguments()
    assert_close(jaxkv.attend(query, cache, tables.tolist(), lengths.tolist()), batch.expected())
    batch.tables = tables.astype(np.int64)
    batch.tables[4, 2] += 2**32
    actual = jaxkv.attend(query, cache, batch.tables, lengths.astype(np.uint8))
    assert_close(actual, batch.expected())


@pytest.mark.parametrize(("B", "T", "M"), [(0, 1, 3), (2, 0, 3), (2, 1, 0)])
def test_empty_calls(rng, B, T, M):
    query, cache, tables, lengths = make_batch(rng).arguments()
    actual = jaxkv.attend(query[:B, :T], cache, tables[:B, :M], lengths[:B], return_lse=True)
    assert_bytes(actual, (np.zeros_like(query[:B, :T]), np.full((B, T, 6), -np.inf, F32)))


@pytest.mark.parametrize(("B", "N"), [(0, 3), (2, 0)])
def test_empty_flat_calls(rng, B, N):
    query, cache, tables, lengths = make_batch(rng).arguments()
    query, starts = query[:N, 0], [0] * (B + 1)
    actual = jaxkv.attend(query, cache, tables[:B], lengths[:B], query_starts=starts)
    assert_bytes(actual, np.zeros_like(query))


@pytest.mark.parametrize("layout", ["NHD", "PAGE_MAJOR"])
def test_traced_layers_under_scan_and_vmap(rng, layout):
    batch = make_batch(rng, BASE.but(format="e4m3/head", layout=layout, L=3))
    layers = np.array([2, -1, 0, 3, 1], np.int32)
    expected = np.stack([batch.expected(layer=layer) for layer in layers])
    for over in (jax.lax.map, lambda f, xs: jax.vmap(f)(xs)):

        def program(layers, *arguments, over=over):
            return over(lambda layer: jaxkv.attend(*arguments, layer=layer), layers)

        assert_close(jax.jit(program)(layers, *batch.arguments()), expected)


def test_vmap_over_queries_shares_the_cache(rng):
    batch = make_batch(rng, lengths=[5, 40, 0, 77, 16, 1])
    query, cache, tables, lengths = batch.arguments()
    query, tables, lengths = (x.reshape(3, 2, *x.shape[1:]) for x in (query, tables, lengths))
    mapped = jax.jit(jax.vmap(jaxkv.attend, (0, None, 0, 0)))
    assert_close(mapped(query, cache, tables, lengths).reshape(batch.query.shape), batch.expected())
    jaxkv.testing.assert_in_place(mapped, query, cache, tables, lengths)


@each_kernel
@pytest.mark.parametrize("over", [jax.lax.map, lambda f, xs: jax.vmap(f)(xs)], ids=["scan", "vmap"])
@pytest.mark.parametrize("sinks", [None, np.arange(6, dtype=F32)], ids=["plain", "sinks"])
def test_traced_scales_and_windows(rng, kernel, over, sinks):
    batch = make_batch(rng, T=2)
    scales, windows = (
        np.array([0.1, -0.3, 0.2, 0.2], F32),
        np.array([2**31 - 1, 9, 0, -5], np.int32),
    )

    def one(pair):
        with kernels.starting_at(kernel):
            return jaxkv.attend(*arguments, scale=pair[0], window=pair[1], sinks=sinks)

    arguments = batch.arguments()
    expected = [batch.expected(scale=x, window=y, sinks=sinks) for x, y in zip(scales, windows)]
    assert_close(jax.jit(functools.partial(over, one))((scales, windows)), np.stack(expected))


def test_vmap_over_offsets_and_over_masks(rng):
    batch = make_batch(rng, lengths=[40, 9], T=[3, 3])
    query, *rest = batch.arguments()
    starts = np.array([[0, 1, 6], [0, 4, 5]])
    actual = jax.vmap(lambda x: jaxkv.attend(query, *rest, query_starts=x))(starts)
    for batch.starts, output in zip(starts, actual, strict=True):
        assert_close(output, batch.expected())

    batch.query, batch.starts, masks = (
        query.reshape(2, 3, 6, -1),
        None,
        rng.random((4, 2, 3, 3)) < 0.6,
    )
    actual = jax.vmap(lambda x: jaxkv.attend(batch.query, *rest, mask=x))(masks)
    assert_close(actual, np.stack([batch.expected(mask=mask) for mask in masks]))


def test_strict_modes(rng):
    batch = make_batch(rng, lengths=[40, 9], T=[3, 1])
    options = {"mask": random_trees(rng, [3, 1], 4), "sinks": np.ones(6, BF16), "return_lse": True}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        output, _ = jaxkv.merge_attention(batch.run(**options))
        tokens = jaxkv.ragged_tokens(batch.tables, batch.lengths, batch.starts, 16, 4)
    assert_close(output, batch.expected(**options)[0])
    assert tokens.positions.tolist() == [37, 38, 39, 8]


@pytest.mark.parametrize("T", [1, 9])
def test_a_cache_in_host_memory(rng, T):
    batch = make_batch(rng, BASE.but(format="int8/token"), lengths=[600, 7], T=T)
    cache = to_cache(batch.twin, memory="pinned_host")
    assert_close(jaxkv.attend(batch.query, cache, batch.tables, batch.lengths), batch.expected())


def test_checkify_reports_what_is_too_large(rng):
    batch = make_batch(rng, BASE.but(L=2))
    query, cache, tables, lengths = batch.arguments()
    checked = jax.jit(checkify.checkify(jaxkv.attend))
    error, actual = checked(query, cache, tables, lengths, layer=1)
    assert error.get() is None
    assert_close(actual, batch.expected(layer=1))
    assert "block_tables" in checked(query, cache, tables + 3, lengths, layer=1)[0].get()
    assert "lengths" in checked(query, cache, tables, lengths + 99, layer=1)[0].get()
    assert "layer" in checked(query, cache, tables, lengths, layer=2)[0].get()


def lower_for_cuda(monkeypatch, batch, **options):
    monkeypatch.setattr("jaxkv._xla.native.require_cuda", lambda devices: None)  # Nothing is run.
    call = functools.partial(jaxkv.attend, query_starts=batch.starts, **options)
    return jax.jit(call).trace(*batch.arguments()).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("spec", "changes", "options", "kernel"),
    [
        (BASE, {}, {"sinks": np.ones(6, F32), "return_lse": True}, "decode"),
        (BASE.but(format="int8/block", layout="INTERLEAVED", S=3, D=256), {"T": 8}, {}, "decode"),
        (BASE.but(format="e4m3", layout="PAGE_MAJOR", H=1, S=1), {"dtype": F16}, {}, "decode"),
        (BASE, {"T": 9}, {}, "prefill"),
        (BASE, {"T": [1] * 5}, {}, "decode"),
        (BASE, {}, {"batch_invariant": True}, "prefill"),
        (BASE, {}, {"mask": np.ones((5, 1, 1), bool)}, "prefill"),
        (BASE.but(D=72, value_dim=8), {}, {}, "decode"),
        (BASE.but(format="e4m3/token", D=72), {"T": 9}, {}, "prefill"),
        (BASE.but(format="NVFP4", layout="HND_INTERLEAVED"), {}, {}, "decode"),
    ],
    ids=str,
)
def test_which_calls_take_which_kernel(rng, monkeypatch, spec, changes, options, kernel):
    with warnings.catch_warnings(action="error", category=jaxkv.SlowPathWarning):
        text = lower_for_cuda(monkeypatch, make_batch(rng, spec, **changes), **options)
    assert "@jaxkv_attend" in text and f'kernel = "{kernel}"' in text


@pytest.mark.parametrize(
    ("spec", "dtype", "argument"),
    [
        (BASE, F32, "query"),
        (BASE.but(format="f32"), BF16, "format"),
        (BASE.but(layout="X_PACKED"), BF16, "layout"),
        (BASE.but(D=20), BF16, "head_dim"),
        (BASE.but(value_dim=272), BF16, "value_dim"),
    ],
    ids=str,
)
def test_a_call_without_a_kernel_warns_for_a_gpu_alone(rng, monkeypatch, spec, dtype, argument):
    batch = make_batch(rng, spec, dtype=dtype)
    with pytest.warns(jaxkv.SlowPathWarning, match=f"`{argument}`"):
        assert "@jaxkv_attend" not in lower_for_cuda(monkeypatch, batch)
    with warnings.catch_warnings(action="error", category=jaxkv.SlowPathWarning):
        jax.jit(jaxkv.attend).trace(*batch.arguments()).lower(lowering_platforms=("cpu",))


@pytest.mark.parametrize("tokens", [1, [1, 20]], ids=["batched", "flat"])
@pytest.mark.parametrize(("format", "width"), [("e4m3/token", 72), ("NVFP4", 80)])
def test_decodes_that_miss_their_kernel_warn(rng, monkeypatch, format, width, tokens):
    batch = make_batch(rng, BASE.but(format=format, D=width), lengths=[30, 40], T=tokens)
    with pytest.warns(jaxkv.SlowPathWarning, match="kernel for decodes needs a `head_dim`"):
        assert 'kernel = "prefill"' in lower_for_cuda(monkeypatch, batch)


def test_the_manual_lists_what_each_kernel_needs():
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "attention.md").read_text()
    for name, needs in kernels.KERNELS.items():
        assert f"`{name}`" in manual
        assert all(need.text in manual for need in needs)


FLAT = np.zeros((5, 6, 32), BF16)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query": np.zeros((5, 6, 32), BF16)}, ValueError, "query"),
        ({"query": np.zeros((5, 1, 5, 32), BF16)}, ValueError, "multiple"),
        ({"query": np.zeros((5, 1, 6, 16), BF16)}, ValueError, "query"),
        ({"query": np.zeros((5, 1, 6, 32), np.int32)}, TypeError, "query"),
        ({"block_tables": np.zeros((4, 3), np.int32)}, ValueError, "block_tables"),
        ({"block_tables": np.zeros((5, 3))}, TypeError, "block_tables"),
        ({"lengths": np.zeros((5, 1), np.int32)}, ValueError, "lengths"),
        ({"window": 0}, ValueError, "window"),
        ({"window": 1.5}, TypeError, "window"),
        ({"soft_cap": 0}, ValueError, "soft_cap"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"scale": np.ones(2)}, TypeError, "scale"),
        ({"scale": jnp.ones(2)}, TypeError, "scale"),
        ({"window": jnp.ones(2, int)}, TypeError, "window"),
        ({"window": jnp.ones(())}, TypeError, "window"),
        ({"query_starts": np.arange(6)}, ValueError, "leave out query_starts"),
        ({"query": FLAT, "query_starts": np.arange(5)}, ValueError, "query_starts must be .6."),
        ({"query": FLAT, "query_starts": np.zeros(6)}, TypeError, "query_starts"),
        ({"sinks": np.zeros(2)}, ValueError, "each query head"),
        ({"sinks": np.zeros(6, bool)}, TypeError, "sinks"),
        ({"mask": np.ones((5, 1, 1), F32)}, TypeError, "booleans"),
        ({"mask": np.ones((5, 1, 150), bool)}, ValueError, "mask must be .5, 1, 1."),
        (
            {"query": FLAT, "query_starts": range(6), "mask": np.ones((5, 129), bool)},
            ValueError,
            "128",
        ),
        ({"cache": BASE.but(L=2)}, ValueError, "layer"),
        ({"cache": BASE.but(value_dim=0)}, ValueError, "no V"),
        ({"cache": BASE.but(format="uint8")}, TypeError, "uint8"),
    ],
)
def test_refusals(rng, changes, error, words):
    names = ("query", "cache", "block_tables", "lengths")
    arguments = dict(zip(names, make_batch(rng).arguments())) | changes
    if "cache" in changes:
        arguments["cache"] = to_cache(Twin(changes["cache"], 2))
    with pytest.raises(error, match=words):
        jaxkv.attend(**arguments)


@pytest.mark.parametrize("T", [1, 9])
def test_gradients_are_refused(rng, T):
    query, *rest = make_batch(rng, T=T).arguments()
    with pytest.raises(Exception, match="stop_gradient"):
        jax.grad(lambda q: jaxkv.attend(q, *rest).astype(jnp.float32).sum())(query)
