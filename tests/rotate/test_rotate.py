"""`rotate_and_store`: its arithmetic, and the bytes that it stores."""

import functools
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import assert_bytes, assert_same, check, make, random_bytes, random_twin, wild
from reference import BF16, E4M3, F16, F32, LAYOUTS, Spec
from reference.rotate import rotate
from rotate_helpers import angles, fuse, projection
from specs import FP4_LAYOUTS, fit, odd, plain, scaled

import jaxkv

# (spec, rotated values), which one kernel serves.
_SIZES = itertools.cycle(
    [(128, 128), (64, 32), (80, 48), (256, 64), (16, 16), (96, 96), (512, 512)]
)
_FP4_SIZES = itertools.cycle([(128, 128), (96, 32), (256, 64), (32, 32), (64, 0)])
_FORMATS = [
    *plain(["bf16"]),
    *zip(itertools.cycle(["e4m3", "f16", "f32", "e5m2"]), LAYOUTS),
    *scaled(["head", "token"]),
    ("e4m3/tensor", "NHD"),
    ("int8/token/pow2", "HND"),
]
FUSED = [
    *((fit(Spec(*pair, L=2, S=3, H=5, D=D)), R) for pair, (D, R) in zip(_FORMATS, _SIZES)),
    *((Spec("NVFP4", x, L=2, S=3, H=5, D=D), R) for x, (D, R) in zip(FP4_LAYOUTS, _FP4_SIZES)),
    (Spec("bf16", H=1, D=128), 128),
    (Spec("bf16", D=192, value_dim=128), 64),
    (Spec("int8/token", "HND", D=32, value_dim=80), 32),
    (Spec("NVFP4", D=64, value_dim=160), 64),
]
# These are rotated first, and then stored.
APART = [
    (Spec("int8/block", "HND", L=2, D=128), 128),
    (Spec("f32", "X_PACKED", D=32), 32),
    (Spec("NVFP4", D=48), 48),
    (Spec("NVFP4", D=64), 16),
    (Spec("bf16", D=96), 24),
    (Spec("e4m3/token", D=576), 64),
    (Spec("bf16", D=32, value_dim=6), 32),
    (odd("e4m3/head", "INTERLEAVED"), 6),
]
CASES = [
    pytest.param(spec, R, dtype, interleaved, id=f"{spec}-R{R}-{dtype}-{interleaved}")
    for (spec, R), dtype, interleaved in zip(
        FUSED + APART, itertools.cycle([BF16, F16, BF16, F32, BF16]), itertools.cycle([0, 0, 1])
    )
]


@pytest.mark.parametrize(("spec", "rotated", "dtype", "interleaved"), CASES)
def test_the_cache_gets_what_store_would_give_it(rng, spec, rotated, dtype, interleaved):
    """Q starts with K's heads and has K's norm, so the query shows the rounded K."""
    (cache, twin), slots = make(rng, spec, 7), wild(rng, 7 * spec.S, 13).reshape(2, 9)
    query, key, value = projection(rng, spec, slots.shape, dtype)
    key[0, :3, 0, :2], key[1, 0] = [[np.inf, 1], [np.nan, -0.0], [0, -np.inf]], 0
    value[1] = random_bytes(rng, value[1].shape, dtype)
    query[..., : spec.H, :] = key
    qkv = (query, key, value) if spec.value_dim or interleaved else fuse((query, key, value))
    cos, sin = angles(rng, slots.shape, rotated, F32)
    weight = rng.normal(1, 0.5, spec.D).astype(F32) if spec.D % 3 else None
    options = {"interleaved": interleaved, "norms": None if weight is None else (weight, weight)}
    layer = spec.L and 1

    step = jax.jit(functools.partial(jaxkv.rotate_and_store, **options), donate_argnums=0)
    cache, actual = step(cache, slots, qkv, cos, sin, layer=layer)
    assert_rounded(actual, rotate(query, cos, sin, interleaved, weight), dtype)
    key = np.asarray(actual)[..., : spec.H, :]
    assert_same(cache, reference.store(twin, slots, key, value, layer=layer))


def assert_rounded(actual, exact, dtype):
    """Half a unit of `dtype` off, beside float32's error in sums of the head's larger values."""
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    actual, finite, limits = (
        np.asarray(actual, np.float64),
        np.isfinite(exact),
        jnp.finfo(dtype),
    )
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    actual, exact = (np.where(finite, x, 0) for x in (actual, exact))
    rounding = float(limits.eps) / 2 * np.maximum(np.abs(exact), float(limits.tiny))
    assert (np.abs(actual - exact) <= rounding + 1e-6 * np.abs(exact).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("spec", "rotated", "tokens", "kernels"),
    [
        *((*case, 600, 1) for case in (FUSED[0], *FUSED[-4:])),
        (Spec("bf16", "X_PACKED", H=8), 16, 64, 1),
        (Spec("bf16", "X_PACKED", H=8), 16, 65, 2),
        (*APART[0], 256, 2),
        (*APART[0], 257, 3),
    ],
    ids=str,
)
def test_the_number_of_kernels(rng, spec, rotated, tokens, kernels):
    slots = np.arange(tokens)
    arguments = slots, projection(rng, spec, slots.shape), *angles(rng, slots.shape, rotated)
    step = jax.jit(functools.partial(jaxkv.rotate_and_store, layer=spec.L and 0))
    text = step.lower(make(rng, spec, 2)[0], *arguments).as_text()
    assert text.count("custom_call @jaxkv_") == kernels


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, 1, 1, 2, 5]), (True, [-2, 1, 1.5, 2, 5])]
)
def test_a_known_answer(interleaved, expected):
    """The first pair makes a quarter turn, and the second is halved."""
    cache = jaxkv.allocate(jaxkv.CacheSpec(block_size=1, num_heads=1, head_dim=5), 1)
    qkv = np.tile(np.arange(1, 6, dtype=F32), (3, 1))
    cache, query = jaxkv.rotate_and_store(
        cache, 0, qkv, [0, 0.5], [1.0, 0], interleaved=interleaved
    )
    assert query.tolist() == [expected]
    assert [x.tolist() for x in jaxkv.load(cache, 0)] == [[expected], [[1, 2, 3, 4, 5]]]


@pytest.mark.parametrize(
    ("interleaved", "rotated"), [(False, [0.5403, 0, 0.8415, 0]), (True, [0.5403, 0.8415, 0, 0])]
)
def test_half_a_head_turns_by_known_angles(interleaved, rotated):
    cache = jaxkv.allocate(jaxkv.CacheSpec(block_size=1, num_heads=1, head_dim=8, format=F32), 1)
    head, theta = np.array([[1, 0, 0, 0, 5, 6, 7, 8]], F32), np.array([1, 0.01])
    cache, query = jaxkv.rotate_and_store(
        cache, 0, (head,) * 3, np.cos(theta), np.sin(theta), interleaved=interleaved
    )
    key, value = jaxkv.load(cache, 0)
    np.testing.assert_allclose(np.concatenate([query, key]), [[*rotated, 5, 6, 7, 8]] * 2, 1e-4)
    assert_bytes(value, head)


def test_the_query_of_a_skipped_slot_is_rotated(rng):
    cache, twin = make(rng, Spec(D=2), 2)
    qkv = np.tile(np.array([1, 0], BF16), (2, 3 * twin.spec.H, 1))
    cache, query = jaxkv.rotate_and_store(cache, [-1, 2**31 - 1], qkv, [[0.0]] * 2, [[1.0]] * 2)
    assert_same((cache, query), (twin, qkv[:, : twin.spec.H, ::-1].copy()))


@pytest.mark.parametrize(
    ("D", "rotated", "interleaved", "dtype", "tables", "weights"),
    [
        (128, 128, False, F32, (F32, F32), (F32, F32)),
        (128, 64, True, BF16, (F32, F32), (BF16, BF16)),
        (80, 32, False, F16, (BF16, BF16), (F16, F16)),
        (64, 64, True, F32, (F16, F16), (BF16, F32)),
        (256, 0, False, BF16, (F32, F32), (F32, F32)),
        (32, 32, False, BF16, (F16, BF16), (E4M3, E4M3)),
        (72, 18, False, F32, (F16, F16), (BF16, BF16)),
        (7, 4, True, BF16, (F32, F32), (F32, F32)),
    ],
    ids=str,
)
def test_norms_and_angles_of_any_type(rng, D, rotated, interleaved, dtype, tables, weights):
    spec, slots, eps = Spec("f32", D=D), np.arange(11), 0.01
    qkv = projection(rng, spec, slots.shape, dtype, group=3)
    cos, sin = (x.astype(t) for x, t in zip(angles(rng, slots.shape, rotated, F32), tables))
    norms = [rng.normal(1, 0.5, D).astype(t) for t in weights]
    options = {"interleaved": interleaved, "norms": norms, "eps": eps}
    step = jax.jit(functools.partial(jaxkv.rotate_and_store, **options))
    cache, query = step(make(rng, spec, 3)[0], slots, fuse(qkv), cos, sin)
    key, value = map(np.asarray, jaxkv.load(cache, slots))
    assert_bytes((key, value), (key.astype(dtype).astype(F32), qkv[2].astype(F32)))
    for actual, x, weight in zip((query, key.astype(dtype)), qkv, norms):
        assert_rounded(actual, rotate(x, cos, sin, interleaved, weight, eps), dtype)


@pytest.mark.parametrize(("format", "tokens"), [("bf16", 1), ("e4m3/token", 301), ("NVFP4", 301)])
def test_a_real_models_heads(rng, format, tokens):
    spec, slots = Spec(format, S=16, H=8, D=128), rng.permutation(320)[:tokens]
    arguments = fuse(projection(rng, spec, (tokens,), group=4)), *angles(rng, (tokens,), 128)
    twin = random_twin(rng, spec, 20)
    check(lambda kv, *x: kv.rotate_and_store(*x), [twin], slots, *arguments)


def test_a_query_depends_neither_on_the_batch_nor_on_the_cache(rng):
    spec = Spec(S=16, D=128)
    arguments = np.arange(40), fuse(projection(rng, spec, (40,))), *angles(rng, (40,), 128, F32)
    norms = tuple(rng.normal(size=(2, 128)).astype(BF16))
    step = jax.jit(functools.partial(jaxkv.rotate_and_store, norms=norms))
    whole = step(make(rng, spec, 3)[0], *arguments)[1]
    for other in (spec.but(format="int8/block"), spec.but(layout="X_PACKED")):
        assert_bytes(step(make(rng, other, 3)[0], *(x[7:] for x in arguments))[1], whole[7:])


@pytest.mark.gpu
@pytest.mark.large
def test_more_tiles_than_a_grids_y_axis_holds():
    tokens, spec = 4 * 65536 + 3, jaxkv.CacheSpec(block_size=1, num_heads=1, head_dim=272)
    qkv = jax.random.normal(jax.random.key(0), (tokens, 3, 272), BF16)
    slots, turn = np.arange(tokens)[::-1], jnp.ones((tokens, 136))
    cache, query = jaxkv.rotate_and_store(jaxkv.allocate(spec, tokens), slots, qkv, -turn, 0 * turn)
    key, value = jaxkv.load(cache, slots)
    assert (jnp.concatenate([-query, -key, value], 1) == qkv).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_qwen3_layer_matches_transformers(dtype):
    """A prompt, then decodes."""
    with np.load(pathlib.Path(__file__).parents[1] / "data" / "qwen3_attention.npz") as file:
        recorded = {name: file[name].astype(F32) for name in file}
    weight = np.concatenate([recorded[f"{name}_weight"] for name in "qkv"])
    qkv = (recorded["hidden"] @ weight.T).reshape(40, 8, 128).astype(dtype)
    options = {"norms": (recorded["q_norm"], recorded["k_norm"]), "eps": recorded["eps"]}
    tables = np.array([[2, 0, 1]])

    @jax.jit
    def step(cache, positions, qkv, cos, sin):
        slots = jaxkv.slots_for(tables, positions, 16)
        cache, query = jaxkv.rotate_and_store(cache, slots, qkv, cos, sin, **options)
        return cache, jaxkv.attend(query, cache, tables, positions[:, -1] + 1)

    cache = jaxkv.allocate(
        jaxkv.CacheSpec(block_size=16, num_heads=2, head_dim=128, format=dtype), 3
    )
    outputs = []
    for at in np.split(np.arange(40)[None], range(30, 40), axis=1):
        cache, output = step(cache, at, qkv[at], recorded["cos"][at], recorded["sin"][at])
        outputs.append(np.asarray(output[0], F32))
    actual = np.concatenate(outputs).reshape(40, -1) @ recorded["o_weight"].T
    np.testing.assert_allclose(actual, recorded["output"], atol=2e-5 if dtype == F32 else 0.04)
