"""`sparse.attend` against float64 attention and known results, on latent and K/V caches."""

import itertools

import jax
import numpy as np
import pytest
import reference
from attention_helpers import BASE, assert_close, make_batch, unwritten
from helpers import assert_bytes
from latent_helpers import (
    KERNELS,
    Case,
    Selection,
    each_fast_kernel,
    each_kernel,
    in_turn,
    latent,
    make_selection,
    mla,
    on_any_kernel,
    with_any_scales,
)
from reference import BF16, F16, F32, LAYOUTS, Spec
from specs import CODES, PERS, fit

import jaxkv

MODELS = [
    Case(latent(), 128, (6,)),
    Case(latent(D=640, S=1), 16, (3, 2), "soft_cap"),
    Case(latent("f16", 512, S=7, L=2), 1, (140,), "layer sinks", F16),
    Case(latent("e4m3", S=16), 64, (6, 1), "batch_invariant"),
    Case(latent("DSV32_656"), 16, (6, 1)),
    Case(latent("DSV32_656", S=3, L=2), 128, (6,), "layer sinks"),
    Case(latent("DSV4_584"), 64, (2, 3), "sinks"),
    Case(latent("DSV4_528", S=5), 17, (1, 2, 3), "soft_cap batch_invariant"),
    Case(latent("DSV41_528", S=5), 16, (6,)),
    Case(latent("DSV41_288"), 64, (6,), "sinks"),
]
"""The rows of real models, which both tensor-core kernels serve."""

OTHERS = [
    Case(latent("DSV4_584", S=2), 16, (), value_dim=448),
    Case(latent("int8/token", 640, S=16), 33, (6,), "sinks"),
    Case(latent("DSV32_656", S=9), 3, (6,), "sinks soft_cap", F32),
    Case(latent("e4m3/block", S=16), 8, (6,), value_dim=576),
    Case(latent("INDEX_FP4", S=6), 4, (6,), value_dim=96),
    Case(latent("f32", 77, S=3), 5, (6,), "batch_invariant", F32, value_dim=41),
    Case(latent("INDEX_FP8"), 64, (6,), value_dim=128),
    Case(latent("INDEX_MXFP8", S=16), 2, (6,), dtype=F16, value_dim=64),
]


def with_v():
    """Every layout, code and kind of scale, and the usual head sizes, without their product."""
    formats = ["bf16", "f16", "e4m3", *map("/".join, itertools.product(CODES, PERS))]
    layouts, options = LAYOUTS, ["", "sinks", "soft_cap layer", "batch_invariant"]
    sizes = [(16, 2, 128, 8), (3, 3, 64, 3), (1, 1, 256, 17), (48, 2, 72, 32), (5, 4, 128, 64)]
    for format, layout, (S, H, D, heads), names in zip(
        formats, *map(itertools.cycle, (layouts, sizes, options))
    ):
        spec = fit(Spec(format, layout, S=S, H=H, D=D, L=2 if "layer" in names else None))
        yield Case(spec, heads, (6,), names, F16 if format in ("f16", "int8/token") else BF16)


WITH_V = [
    *with_v(),
    Case(BASE.but(D=192, value_dim=128), 4, (2, 3), "sinks"),
    Case(BASE.but(format="NVFP4", D=128), 8, (6,)),
    Case(BASE.but(format="f32", D=11, value_dim=6), 6, (6,), dtype=F32),
]


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        *itertools.product(KERNELS[:2], MODELS),
        *on_any_kernel(OTHERS),
        *in_turn(WITH_V, KERNELS[:2]),
    ],
    ids=str,
)
def test_formats_sizes_and_keywords(rng, kernel, case):
    K = rng.choice([65, 128, 150])
    selection = make_selection(rng, case.spec, case.tokens, K, case.heads, case.dtype)
    if case.spec.format == "DSV32_656":
        with_any_scales(rng, selection.twin)
    selection.check(kernel, **case.keywords(rng))


@pytest.mark.long_context
@pytest.mark.parametrize(
    ("kernel", "case"),
    in_turn(
        [
            Case(latent("DSV32_656"), 16, (1,)),
            Case(latent(), 65, (6,), "sinks"),
            Case(BASE.but(format="e4m3/token"), 4, (6,), "sinks"),
            Case(latent("DSV4_584"), 128, (6,), "sinks"),
            Case(BASE.but(D=128), 8, (3,)),
        ]
    ),
    ids=str,
)
def test_split_lists_are_right_and_repeatable(rng, kernel, case):
    selection, options = (
        make_selection(rng, case.spec, case.tokens, 2048, case.heads),
        case.keywords(rng),
    )
    selection.query *= 2
    first = selection.check(kernel, **options)
    assert_bytes(selection.run(kernel, return_lse=True, **options), first)


@pytest.mark.gpu
@pytest.mark.long_context
@each_fast_kernel
@pytest.mark.parametrize(
    ("format", "heads", "K"), [("DSV32_656", 16, 70), ("bf16", 60, 600), ("DSV4_584", 128, 600)]
)
def test_batches_that_fill_the_gpu_with_whole_or_halved_lists(rng, kernel, format, heads, K):
    selection, sinks = make_selection(rng, latent(format), K=K, heads=heads), np.ones(heads, F32)
    options = mla(selection.twin.spec) | {"sinks": sinks, "return_lse": True}
    expected, expected_lse = selection.expected(**options)
    for batch in (16, 32, 64, 128, 256):
        tokens = np.arange(batch) % 6
        other = Selection(selection.query[tokens], selection.twin, selection.slots[tokens])
        output, lse = other.run(kernel, **options)
        assert_close(output, expected[tokens])
        np.testing.assert_allclose(lse, expected_lse[tokens], atol=1e-2)


@each_fast_kernel
def test_a_tiny_scale_and_a_later_larger_logit(rng, kernel):
    twin = unwritten(rng, latent("e4m3/tensor", 512), 1)
    twin.scales[0][...] = 2.0**-112
    rows = np.ones((2, 1, 512), F32)
    rows[1, 0, 0] = 8
    reference.store(twin, [0, 1], rows * 2.0**-112)
    query, slots = np.zeros((1, 1, 512), BF16), np.full((1, 64), -1, np.int32)
    query[..., 0], slots[0, [0, 40]] = 2.0**112, [0, 1]
    options = {"value_dim": 512, "scale": np.log(2), "batch_invariant": True}
    output = Selection(query, twin, slots).run(kernel, **options)
    np.testing.assert_allclose(np.asarray(output, F32)[..., 1:], 2.0**-112, rtol=0.01)


@each_fast_kernel
@pytest.mark.parametrize(("format", "gain"), [("DSV4_584", 2.0**40), ("DSV4_528", 2.0**-10)])
def test_scales_far_apart_and_outside_float16(rng, kernel, format, gain):
    """Each run of 64 columns is right by its own size, and the tokens' sizes rise."""
    twin, slots = unwritten(rng, latent(format), 2), np.arange(100, dtype=np.int32)
    sizes = (gain * np.exp2(rng.permutation(8) * 2.0)).repeat(64)
    rows = rng.standard_normal((100, 1, 512)) * sizes * np.exp2(slots // 10)[:, None, None]
    reference.store(twin, slots, rows.astype(F32))
    query = (rng.standard_normal((2, 3, 512)) / sizes / 2**9).astype(BF16)
    selection, options = Selection(query, twin, np.stack([slots, slots[::-1]])), mla(twin.spec)
    both = selection.run(kernel, **options), selection.expected(**options)
    assert_close(*(x.reshape(2, 3, 8, 64) for x in both))


@pytest.mark.long_context
@each_fast_kernel
def test_a_prompt_with_many_lists_for_each_multiprocessor(rng, kernel):
    selection = make_selection(rng, latent("DSV32_656"), K=330, heads=2)
    expected, tokens = selection.expected(**mla(latent())), rng.integers(6, size=2200)
    prompt = Selection(selection.query[tokens], selection.twin, selection.slots[tokens])
    assert_close(prompt.run(kernel, **mla(latent())), expected[tokens])


@pytest.mark.parametrize(
    ("kernel", "spec"), [*itertools.product(KERNELS, [latent(S=4)]), ("latent", BASE)], ids=str
)
def test_invalid_slots_are_masked_and_repeated_ones_count_twice(rng, kernel, spec):
    twin = unwritten(rng, spec, 3)
    rows = np.array([2, 6], F32)[:, None, None] * np.ones((spec.H, spec.D), F32)
    reference.store(twin, [5, 9], *[rows] * len(spec.widths))
    slots = np.full((3, 68), -1, np.int32)
    slots[0, 64:], slots[2, [0, 1, 40, 67]] = [5, -1, 2**31 - 1, 9], [9, 9, 5, 9]
    selection = Selection(np.zeros((3, spec.H, spec.D), BF16), twin, slots)
    output, lse = selection.check(kernel, **mla(spec))
    assert (np.asarray(output, F32).T == [4, 0, 5]).all()
    np.testing.assert_allclose(lse[:, 0], [np.log(2), -np.inf, np.log(4)], rtol=1e-6)


@each_fast_kernel
def test_a_nan_stays_with_the_token_that_lists_it(rng, kernel):
    selection = make_selection(rng, latent(), (4,), K=1, heads=3)
    expected = selection.expected(**mla(latent()))
    selection.slots[1], selection.query[2, 1] = 0, np.nan
    selection.slots[2] = selection.slots[0]
    expected[2] = expected[0]  # One key, whatever the query.
    output = np.asarray(selection.run(kernel, **mla(latent())))
    spoiled = np.array([[0, 0, 0], [1, 1, 1], [0, 1, 0], [0, 0, 0]], bool)
    assert np.isnan(output[spoiled].astype(F32)).all()
    assert_close(output[~spoiled], expected[~spoiled])


def test_listing_every_earlier_slot_is_dense_attention(rng):
    batch = make_batch(rng, latent("DSV32_656", S=16), lengths=[5, 70], T=3, group=16)
    query, cache, tables, lengths = batch.arguments()
    counts = lengths[:, None] - np.arange(3)[::-1]
    positions = np.where(np.arange(80) < counts[..., None], np.arange(80), -1)
    slots = jaxkv.slots_for(tables, positions, 16)
    actual = jaxkv.sparse.attend(query, cache, slots, **mla(latent()))
    assert_close(actual, batch.expected(**mla(latent())))


@pytest.mark.long_context
@each_kernel
def test_batch_invariant_bytes_alone_and_in_any_batch(rng, kernel):
    spec = {"latent": latent("DSV32_656"), "latent_sm80": latent()}.get(kernel, BASE)
    selection = make_selection(rng, spec, K=1100, heads=2)
    selection.query *= 2
    options = mla(spec) | {"sinks": np.array([1, 6], F32), "batch_invariant": True}
    expected = jax.device_get(selection.check(kernel, **options))
    for tokens in ([0], [2], np.arange(140).reshape(2, 70) % 6):
        other = Selection(selection.query[tokens], selection.twin, selection.slots[tokens])
        actual = other.run(kernel, return_lse=True, **options)
        assert_bytes(actual, tuple(x[tokens] for x in expected))
