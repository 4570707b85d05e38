"""`attend(value_dim=)` and `sparse.attend` under JAX's transformations, and what they refuse."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from attention_helpers import BASE, assert_close, make_batch
from helpers import assert_bytes, to_cache
from jax.experimental import checkify
from latent_helpers import latent, make_selection, mla
from reference import BF16, F16, F32, Twin

import jaxkv
from jaxkv import sparse

MLA = mla(latent())


def make_call(rng, kind, spec, dtype=BF16):
    """A function, and the `Batch` or `Selection` that holds its arguments."""
    if kind == "dense":
        return jaxkv.attend, make_batch(rng, spec, [5, 40, 0, 77, 16, 1], group=4, dtype=dtype)
    return sparse.attend, make_selection(rng, spec, K=20, heads=4, dtype=dtype)


each_call = pytest.mark.parametrize("kind", ["dense", "sparse"])


@each_call
@pytest.mark.parametrize("over", [jax.lax.map, lambda f, xs: jax.vmap(f)(xs)], ids=["scan", "vmap"])
def test_traced_layers_and_scales(rng, kind, over):
    attend, inputs = make_call(rng, kind, latent("DSV32_656", S=16, L=3))
    layers, scales = np.array([2, -1, 0, 3], np.int32), np.array([0.03, 1, -0.02, 1], F32)

    def program(pairs, *arguments):
        return over(lambda x: attend(*arguments, layer=x[0], scale=x[1], value_dim=512), pairs)

    expected = [inputs.expected(layer=x, scale=y, value_dim=512) for x, y in zip(layers, scales)]
    assert_close(jax.jit(program)((layers, scales), *inputs.arguments()), np.stack(expected))


@each_call
def test_vmap_over_queries_shares_the_cache(rng, kind):
    attend, inputs = make_call(rng, kind, latent(S=16))
    query, cache, *indices = inputs.arguments()
    query, *indices = (x.reshape(3, 2, *x.shape[1:]) for x in (query, *indices))
    mapped = jax.jit(jax.vmap(functools.partial(attend, **MLA), (0, None, *[0] * len(indices))))
    expected = inputs.expected(**MLA)
    assert_close(mapped(query, cache, *indices).reshape(expected.shape), expected)
    jaxkv.testing.assert_in_place(mapped, query, cache, *indices)


def test_vmap_over_slots_and_sinks(rng):
    selection = make_selection(rng, latent(S=16), K=20, heads=4)
    query, cache, slots = selection.arguments()
    lists, sinks = np.stack([slots, slots[::-1]]), rng.normal(size=(2, 4)).astype(F32)
    actual = jax.vmap(lambda x, y: sparse.attend(query, cache, x, sinks=y, **MLA))(lists, sinks)
    for selection.slots, own, output in zip(lists, sinks, actual, strict=True):
        assert_close(output, selection.expected(sinks=own, **MLA))


@each_call
def test_a_cache_in_host_memory_under_strict_modes(rng, kind):
    attend, inputs = make_call(rng, kind, latent(S=16))
    query, _, *indices = inputs.arguments()
    cache, options = to_cache(inputs.twin, "pinned_host"), MLA | {"sinks": np.ones(4, BF16)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        output, _ = attend(query, cache, *indices, return_lse=True, **options)
    assert_close(output, inputs.expected(**options))


def test_slots_of_any_integer_type(rng):
    selection = make_selection(rng, latent(S=16), K=20, heads=4)
    query, cache, slots = selection.arguments()
    assert_close(sparse.attend(query, cache, slots.tolist(), **MLA), selection.expected(**MLA))
    selection.slots = slots.astype(np.int64)
    selection.slots[0, :10] += 2**32
    assert_close(sparse.attend(query, cache, selection.slots, **MLA), selection.expected(**MLA))


@pytest.mark.parametrize(("B", "T", "M"), [(0, 1, 3), (2, 0, 3), (2, 1, 0)])
def test_empty_calls(rng, B, T, M):
    query, cache, tables, lengths = make_batch(rng, latent(), [5, 70]).arguments()
    query, options = query[:B, :T], MLA | {"return_lse": True}
    expected = np.zeros((B, T, 3, 512), BF16), np.full((B, T, 3), -np.inf, F32)
    assert_bytes(jaxkv.attend(query, cache, tables[:B, :M], lengths[:B], **options), expected)
    assert_bytes(sparse.attend(query, cache, np.zeros((B, T, M), int), **options), expected)


def test_with_no_slots_the_lse_is_the_sink(rng):
    query, cache, slots = make_selection(rng, BASE, heads=2).arguments()
    sinks = np.array([1.5, -2], F32)
    output, lse = sparse.attend(query, cache, slots[:, :0], sinks=sinks, return_lse=True)
    assert_bytes(output, np.zeros_like(query))
    np.testing.assert_allclose(lse, np.tile(sinks, (6, 1)), rtol=1e-6)


def test_checkify_reports_what_is_too_large(rng):
    selection = make_selection(rng, latent(S=16, L=2), (2,), K=20, heads=4)  # Valid, or -1.
    query, cache, slots = selection.arguments()
    checked = jax.jit(checkify.checkify(functools.partial(sparse.attend, **MLA)))
    error, actual = checked(query, cache, slots, layer=1)
    assert error.get() is None
    assert_close(actual, selection.expected(layer=1, **MLA))
    assert "layer" in checked(query, cache, slots, layer=2)[0].get()
    slots[1, 3] = selection.twin.num_slots
    assert "slots" in checked(query, cache, slots, layer=1)[0].get()


def lower_for_cuda(monkeypatch, attend, inputs):
    monkeypatch.setattr("jaxkv._xla.native.require_cuda", lambda devices: None)  # Nothing is run.
    call = jax.jit(functools.partial(attend, **mla(inputs.twin.spec)))
    return call.trace(*inputs.arguments()).lower(lowering_platforms=("cuda",)).as_text()


@each_call
@pytest.mark.parametrize(
    "spec",
    [
        *(latent(D=D) for D in (512, 576, 640)),
        *(latent(format, S=16) for format in ("f16", "e4m3", "DSV32_656", "DSV4_584", "DSV4_528")),
        *(latent(format, S=16) for format in ("DSV41_528", "DSV41_288")),
        *(BASE.but(format=format, D=128) for format in ("bf16", "e4m3/token", "NVFP4")),
    ],
    ids=str,
)
def test_real_models_have_a_kernel(rng, monkeypatch, kind, spec):
    with warnings.catch_warnings(action="error", category=jaxkv.SlowPathWarning):
        call = make_call(rng, kind, spec, F16 if spec.format == "f16" else BF16)
        assert "@jaxkv_attend" in lower_for_cuda(monkeypatch, *call)


@each_call
@pytest.mark.parametrize(
    ("spec", "dtype", "argument"),
    [(latent(), F32, "query"), (latent("f32"), BF16, "format"), (latent(D=515), BF16, "")],
    ids=str,
)
def test_a_call_without_a_kernel_warns(rng, monkeypatch, kind, spec, dtype, argument):
    with pytest.warns(jaxkv.SlowPathWarning, match=f"`{argument}"):
        lower_for_cuda(monkeypatch, *make_call(rng, kind, spec, dtype))


@each_call
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"value_dim": None}, ValueError, "value_dim"),
        ({"scale": None}, ValueError, "scale"),
        ({"value_dim": 0}, ValueError, "value_dim"),
        ({"value_dim": 577}, ValueError, "value_dim"),
        ({"value_dim": 1.5}, TypeError, "value_dim"),
        ({"cache": BASE.but(H=1, D=576)}, ValueError, "value_dim"),
        ({"cache": latent(D=512)}, ValueError, "query"),
        ({"cache": latent(H=3)}, ValueError, "multiple"),
        ({"cache": latent("uint8")}, TypeError, "uint8"),
        ({"cache": latent(L=2)}, ValueError, "layer"),
        ({"soft_cap": 0}, ValueError, "soft_cap"),
        ({"scale": float("inf")}, ValueError, "scale"),
        ({"sinks": np.zeros(1)}, ValueError, "each query head"),
    ],
)
def test_refusals(rng, kind, changes, error, words):
    attend, inputs = make_call(rng, kind, latent())
    (query, cache, *indices), options = inputs.arguments(), MLA | changes
    if "cache" in options:
        cache = to_cache(Twin(options.pop("cache"), 2))
    with pytest.raises(error, match=words):
        attend(query, cache, *indices, **options)


@pytest.mark.parametrize(
    ("query", "slots", "error", "words"),
    [
        (np.zeros((3, 2, 32), BF16), np.zeros((4, 5), int), ValueError, "slots"),
        (np.zeros((3, 1, 2, 32), BF16), np.zeros((3, 5), int), ValueError, "slots"),
        (np.zeros((2, 32), BF16), np.int32(0), ValueError, "slots"),
        (np.zeros((3, 2, 32), BF16), np.zeros((3, 5)), TypeError, "slots"),
        (np.zeros(32, BF16), np.zeros(5, int), ValueError, "query"),
        (np.zeros((3, 2, 32), np.int32), np.zeros((3, 5), int), TypeError, "query"),
    ],
)
def test_refusals_of_a_query_and_its_slots(query, slots, error, words):
    with pytest.raises(error, match=words):
        sparse.attend(query, to_cache(Twin(BASE, 2)), slots)


@each_call
def test_gradients_are_refused(rng, kind):
    attend, inputs = make_call(rng, kind, latent())
    query, *rest = inputs.arguments()
    with pytest.raises(Exception, match="stop_gradient"):
        jax.grad(lambda q: attend(q, *rest, **MLA).astype(jnp.float32).sum())(query)


@pytest.mark.parametrize("shape", [(3,), (3, 7), (3, 2, 7), (3, 2, 1, 7), (3, 0, 7), (0, 2, 7)])
@pytest.mark.parametrize("width", [0, 4])
def test_slots_for_positions_of_any_rank(rng, shape, width):
    tables = rng.integers(-1, 9, (shape[0], width)).astype(np.int32)
    positions = rng.choice([-(2**31), *range(-2, 23), 2**31 - 1], shape).astype(np.int32)
    assert_bytes(jaxkv.slots_for(tables, positions, 5), reference.slots_for(tables, positions, 5))


@pytest.mark.parametrize("shape", [(), (2,), (2, 3, 7)])
def test_slots_for_needs_a_table_for_each_row(shape):
    with pytest.raises(ValueError, match="positions"):
        jaxkv.slots_for(np.zeros((3, 4), int), np.zeros(shape, int), 5)
