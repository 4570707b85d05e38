"""Any operand or result may be aligned only to its element.

On a GPU, XLA fuses a slice into a custom call and passes a pointer into the larger buffer. It does
so for slices that are a multiple of 256 bytes, so most sizes here are.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_bytes, assert_same, distinct, make, random_values, to_cache
from reference import BF16, F32, Spec, indexer
from reference import sparse as model
from reference.attention import attend, sparse_attend

import jaxkv
from jaxkv import sparse
from jaxkv._attention import kernels
from jaxkv._tokens.plan import MAX_UNINDEXED

TOKENS, BLOCKS = 64, 64
SPECS = [
    *(Spec(format, S=16, H=2, D=64) for format in ("bf16", "e4m3", "e4m3/token", "int8/block")),
    Spec("bf16", "X_PACKED", S=16, H=2, D=64),
    Spec("uint8", "X_PACKED_ASM", S=16, H=2, D=64),
    *(Spec(format, S=16) for format in ("DSV32_656", "INDEX_FP8", "INDEX_FP4", "DSV41_288")),
    Spec("NVFP4", S=16, H=2, D=48),
]


def at_offset(offset, function, *arguments):
    """Calls `function` with every array cut from a larger one, and its results put into others."""
    leaves, tree = jax.tree.flatten(arguments)

    def padded(x):
        return np.concatenate([np.zeros(offset, x.dtype), np.ravel(x), np.zeros(5, x.dtype)])

    shapes, result_tree = jax.tree.flatten(jax.eval_shape(function, *arguments))

    @functools.partial(jax.jit, donate_argnums=1)
    def program(inputs, outputs):
        cut = (x[offset : offset + y.size].reshape(y.shape) for x, y in zip(inputs, leaves))
        results = jax.tree.leaves(function(*tree.unflatten(cut)))
        return [
            jax.lax.dynamic_update_slice(x, y.ravel(), (offset,)) for x, y in zip(outputs, results)
        ]

    outputs = [jnp.asarray(padded(np.zeros(x.shape, x.dtype))) for x in shapes]
    outputs = program([padded(np.asarray(x)) for x in leaves], outputs)
    cut = (np.asarray(x)[offset:-5].reshape(y.shape) for x, y in zip(outputs, shapes))
    return result_tree.unflatten(cut)


def finite(rng, spec):
    """A cache and its twin without NaNs, whose bits XLA's own slices may change."""
    twin = reference.Twin(spec, BLOCKS)
    reference.store(twin, np.arange(twin.num_slots), *values_for(rng, spec, twin.num_slots))
    return to_cache(twin), twin


def values_for(rng, spec, count):
    return random_values(rng, spec, (count,), None if spec.format == "uint8" else BF16)


@pytest.mark.parametrize("start", [3, 4])
@pytest.mark.parametrize("format", ["bf16", "e4m3/tensor", "e4m3/token", "int8/block"])
def test_keys_and_values_cut_from_a_fused_projection(rng, format, start):
    def step(kv, cache, row):
        key, value = (row[:, at : at + 128].reshape(1, 2, 64) for at in (start, start + 128))
        return kv.store(cache, [5], key, value)

    cache, twin = make(rng, Spec(format, S=16, H=2, D=64), 2)
    row = rng.normal(size=(1, 515)).astype(BF16)
    assert_same(jax.jit(functools.partial(step, jaxkv))(cache, row), step(reference, twin, row))


@pytest.mark.parametrize("offset", [1, 4])
@pytest.mark.parametrize(
    ("spec", "count"), [*((x, TOKENS) for x in SPECS), (SPECS[3], MAX_UNINDEXED + 1)], ids=str
)
def test_stores_and_loads(rng, spec, count, offset):
    cache, twin = finite(rng, spec)
    slots, values = distinct(rng, twin.num_slots, count), values_for(rng, spec, count)
    for load in ("load", "load_raw"):
        actual = at_offset(offset, getattr(jaxkv, load), cache, slots)
        assert_same(actual, getattr(reference, load)(twin, slots))
    actual = at_offset(offset, jaxkv.store, cache, slots, *values)
    assert_same(actual, reference.store(twin, slots, *values))


@pytest.mark.parametrize(("spec", "offset"), list(zip(SPECS[:5], [1, 4, 1, 1, 4])), ids=str)
def test_rotate_and_store(rng, spec, offset):
    """No place changes a byte of the result."""
    spec = spec.but(D=128)
    cache, twin = finite(rng, spec)
    shapes = (TOKENS, 8, 128), (2, TOKENS, 64), (2, 128)
    qkv, angles, norms = (rng.normal(size=x).astype(t) for x, t in zip(shapes, (BF16, F32, BF16)))
    arguments = cache, distinct(rng, twin.num_slots, TOKENS), qkv, *angles, tuple(norms)

    def call(*arguments):
        return jaxkv.rotate_and_store(*arguments[:-1], norms=arguments[-1])

    assert_bytes(at_offset(offset, call, *arguments), jax.jit(call)(*arguments))


@pytest.mark.parametrize("spec", SPECS[::2], ids=str)
def test_moves(rng, spec):
    (source, source_twin), (target, twin) = finite(rng, spec), finite(rng, spec)
    src, dst = (distinct(rng, BLOCKS, BLOCKS) for _ in range(2))
    actual = at_offset(1, jaxkv.transfer_blocks, source, target, src, dst)
    assert_same(actual, reference.transfer_blocks(source_twin, twin, src, dst))


@pytest.mark.parametrize("spec", [SPECS[0], SPECS[6]], ids=str)
def test_swap_in(rng, spec):
    (host, host_twin), (cache, twin) = finite(rng, spec), finite(rng, spec)
    hot = jax.device_get(sparse.hot_buffer(np.arange(65)[None]))
    selected, host_slots = distinct(rng, 255, 64)[None], distinct(rng, twin.num_slots, 256)[None]
    arguments = hot, selected, np.array([256], np.int32), host_slots
    cache, _, slots = at_offset(1, sparse.swap_in, host, cache, *arguments)
    twin, _, expected = model.swap_in(host_twin, twin, *arguments)
    assert_same((cache, slots), (twin, expected))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_top_k(rng, dtype):
    scores = rng.normal(size=(2, 1024)).astype(dtype)
    assert_bytes(at_offset(1, lambda x: sparse.top_k(x, 64), scores), indexer.top_k(scores, 64))


@pytest.mark.parametrize("offset", [1, 4])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [("INDEX_FP8", reference.E4M3), ("INDEX_FP4", BF16), ("bf16", BF16)],
    ids=str,
)
def test_select(rng, format, dtype, offset):
    """Small integers give exact scores, whichever kernel these addresses allow."""
    twin = reference.Twin(Spec(format, S=16, H=1, D=128, value_dim=0), BLOCKS)
    keys, query, weights = (
        rng.integers(-3, 4, shape).astype(F32)
        for shape in ((twin.num_slots, 128), (2, 32, 4, 128), (2, 32, 4))
    )
    reference.store(twin, np.arange(twin.num_slots), keys)
    query, cache = query.astype(dtype), to_cache(twin)
    batch = distinct(rng, BLOCKS, BLOCKS).reshape(2, -1), distinct(rng, 200, 64).reshape(2, -1)
    expected, select = indexer.select(query, weights, twin, *batch, 16), sparse.select

    actual = at_offset(offset, lambda q, w, *x: select(q, w, cache, *x, 16), query, weights, *batch)
    assert_bytes(actual, expected)
    assert_bytes(
        at_offset(offset, lambda x: select(query, weights, x, *batch, 16), cache), expected
    )


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("format", ["bf16", "e4m3/token"])
def test_attention(rng, format, tokens):
    cache, twin = finite(rng, Spec(format, S=16, H=2, D=64))
    query = (rng.normal(size=(2, tokens, 4, 64)) / 64).astype(BF16)
    arguments = distinct(rng, BLOCKS, BLOCKS).reshape(2, -1), np.array([500, 70], np.int32)
    expected = attend(query, twin, *arguments)

    # A query's place changes no byte of the result.
    actual = at_offset(3, lambda query: jaxkv.attend(query, cache, *arguments), query)
    assert_bytes(actual, jaxkv.attend(query, cache, *arguments))
    for output in (actual, at_offset(1, jaxkv.attend, query, cache, *arguments)):
        assert np.linalg.norm(output.astype(F32) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("format", "offset"), [("bf16", 1), ("DSV32_656", 4), ("DSV4_584", 1)])
def test_latent_attention(rng, format, offset):
    cache, twin = finite(rng, Spec(format, S=16, H=1, D=576, value_dim=0))
    query = (rng.normal(size=(2, 2, 16, twin.spec.D)) / 64).astype(BF16)
    arguments = distinct(rng, BLOCKS, BLOCKS).reshape(2, -1), np.array([200, 70], np.int32)
    options = {"value_dim": 512, "scale": 0.04}
    expected = attend(query, twin, *arguments, **options)
    output = at_offset(offset, functools.partial(jaxkv.attend, **options), query, cache, *arguments)
    assert np.linalg.norm(output.astype(F32) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("format", "width"), [("bf16", 640), ("DSV32_656", 576)])
def test_a_misaligned_query_in_hoppers_latent_kernel(rng, format, width):
    cache, twin = finite(rng, Spec(format, S=16, H=1, D=width, value_dim=0))
    query = (rng.normal(size=(2, 16, width)) / 64).astype(BF16)
    slots = distinct(rng, twin.num_slots, 256).reshape(2, -1)
    options = {"value_dim": 512, "scale": 0.04}
    expected = sparse_attend(query, twin, slots, **options)
    with kernels.starting_at("latent"):
        output = at_offset(1, lambda x: sparse.attend(x, cache, slots, **options), query)
    assert np.linalg.norm(output.astype(F32) - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("spec", [SPECS[2], SPECS[6]], ids=str)
def test_sparse_attention(rng, spec):
    cache, twin = finite(rng, spec)
    query = (rng.normal(size=(2, 64, spec.D)) / 64).astype(BF16)
    slots, sinks = distinct(rng, twin.num_slots, 256).reshape(2, -1), rng.random(64, F32)
    options = {"return_lse": True} | ({"value_dim": 512, "scale": 0.04} if spec.packed else {})

    def call(query, slots, sinks, cache=cache):
        return sparse.attend(query, cache, slots, sinks=sinks, **options)

    # The cache alone may change the kernel, so it is misaligned only in the second call.
    expected = sparse_attend(query, twin, slots, sinks=sinks, **options)
    for output, lse in (at_offset(1, call, query, slots, sinks, *x) for x in ([], [cache])):
        assert np.linalg.norm(output.astype(F32) - expected[0]) < 0.01 * np.linalg.norm(expected[0])
        np.testing.assert_allclose(lse, expected[1], atol=0.02)
