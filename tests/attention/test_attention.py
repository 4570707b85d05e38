"""`attend` against float64 attention, in each kernel, format and layout."""

import itertools

import jax
import numpy as np
import pytest
import reference
from attention_helpers import (
    BASE,
    KERNELS,
    ON_GPU,
    Batch,
    assert_close,
    each_kernel,
    each_prefill_kernel,
    jitted,
    make_batch,
)
from helpers import assert_bytes
from hypothesis import given
from hypothesis import strategies as st
from reference import BF16, F16, F32, LAYOUTS, Spec, Twin
from specs import CODES, FP4_LAYOUTS, PERS, fit, scaled

import jaxkv


def sized(pairs):
    """With each of the kernels' widths in turn, filled and not."""
    sizes = itertools.cycle([(16, 128), (3, 48), (32, 256), (1, 64), (129, 72), (16, 192), (5, 8)])
    return [fit(Spec(*pair, S=S, H=2, D=D)) for pair, (S, D) in zip(pairs, sizes)]


SPECS = [
    *sized(zip(itertools.cycle(["bf16", "f16"]), LAYOUTS)),
    *sized(list(scaled(PERS))[::3]),
    *sized(list(scaled(["token"]))),
    *sized([("e4m3", "NHD"), ("f32", "HND"), ("e4m3/token/pow2", "NHD"), ("int8/head", "HND")]),
    BASE.but(D=192, value_dim=128),
    BASE.but(D=72, value_dim=40),
    BASE.but(format="f16", layout="HND", D=136, value_dim=248),
    BASE.but(format="int8/token", layout="HND", D=32, value_dim=144),
    BASE.but(format="e4m3/token", D=184, value_dim=120),
    BASE.but(format="NVFP4", D=128),
    BASE.but(format="NVFP4", layout="HND", S=3, D=96, value_dim=32),
    BASE.but(format="NVFP4", layout="HND_INTERLEAVED", D=80),
    BASE.but(format="NVFP4", layout="PAGE_MAJOR", S=32, D=64),
    BASE.but(D=11, value_dim=6),
    BASE.but(D=272),
]


@pytest.mark.parametrize(
    "spec",
    [pytest.param(x, marks=[pytest.mark.long_context] * (x.D > 256)) for x in SPECS],
    ids=str,
)
def test_formats_layouts_and_sizes(rng, spec):
    make_batch(rng, spec, T=2).check()
    ragged = make_batch(rng, spec, T=[0, 1, 37, 2, 50], padding=3)
    for kernel in KERNELS:
        ragged.check(kernel)


def test_heads_too_wide_for_tensor_cores(rng):
    make_batch(rng, BASE.but(H=1, D=272), lengths=[40], T=2).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "f16", "NVFP4", *(f"{code}/token" for code in CODES)])
@pytest.mark.parametrize(("D", "T"), [(64, 1), (64, 5), (128, 1), (96, 5), (256, 5)])
def test_every_instance_of_the_decode_kernel(rng, format, D, T):
    make_batch(rng, BASE.but(format=format, D=D), lengths=[0, 3, 1300], T=T).check()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["prefill", "prefill_sm80"])
@pytest.mark.parametrize("format", ["bf16", "f16", "e4m3/token", "NVFP4"])
@pytest.mark.parametrize(("D", "V"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_every_instance_of_the_prefill_kernels(rng, kernel, format, D, V):
    spec = BASE.but(format=format, D=D, value_dim=V)
    batch = make_batch(rng, spec, [2300, 3, 700, 200], T=[1, 3, 50, 200], group=2, padding=2)
    batch.check(kernel)
    batch.check(kernel, batch_invariant=True)


@each_kernel
@pytest.mark.parametrize(("T", "group"), [(1, 1), (1, 8), (1, 71), (3, 5), (8, 4), (9, 2), (70, 1)])
def test_query_tokens_and_groups(rng, kernel, T, group):
    make_batch(rng, BASE.but(H=3), T=T, group=group).check(kernel)


@each_kernel
@pytest.mark.parametrize("format", ["bf16", "f16", "e4m3/token", "NVFP4"])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_query_dtypes(rng, kernel, format, dtype):
    make_batch(rng, BASE.but(format=format), dtype=dtype).check(kernel)


@each_kernel
def test_tensor_cores_round_a_float16_query_for_a_bfloat16_cache(rng, kernel):
    batch = make_batch(rng, lengths=[40], dtype=F16)
    key, value = rng.normal([[[[10]]], [[[0]]]], 1, (2, 40, BASE.H, BASE.D)).astype(F32)
    reference.store(batch.twin, batch.slots(0), key, value)
    batch.query += 3
    actual = batch.run(kernel, scale=1.0)
    if ON_GPU and kernel != "generic":
        batch.query = batch.query.astype(BF16)
    assert_close(actual, batch.expected(scale=1.0))


@each_kernel
@pytest.mark.parametrize(("T", "window"), [(1, 1), (1, 100), (4, 1), (4, 7), (60, 7), (4, 2**40)])
def test_window_never_reads_what_it_has_left(rng, kernel, T, window):
    make_batch(rng, T=T, window=window).check(kernel, window=window)


@pytest.mark.long_context
@each_kernel
@pytest.mark.parametrize("T", [1, 200])
def test_a_window_of_many_tiles(rng, kernel, T):
    make_batch(rng, lengths=[1500, 520, 3], T=T, window=700).check(kernel, window=700)


@each_kernel
@pytest.mark.parametrize("format", ["bf16", "int8/block"])
@pytest.mark.parametrize(("scale", "soft_cap"), [(0.3, 1e9), (None, 0.5), (-0.2, 30), (0, None)])
def test_scale_and_soft_cap(rng, kernel, format, scale, soft_cap):
    make_batch(rng, BASE.but(format=format), T=2).check(kernel, scale=scale, soft_cap=soft_cap)


@pytest.mark.long_context
@each_kernel
@pytest.mark.parametrize("format", ["f16", "e4m3/token"])
def test_logits_that_rise_or_fall_along_the_sequence(rng, kernel, format):
    batch = make_batch(rng, BASE.but(format=format), lengths=[5000], T=8, dtype=F16)
    key, value = rng.normal(size=(2, 5000, BASE.H, BASE.D)).astype(F32)
    key[..., 0] = np.linspace(-8, 8, 5000)[:, None]
    reference.store(batch.twin, batch.slots(0), key, value)
    batch.query[..., 0] = [60, -60, 0, 5, 200, -1]
    batch.check(kernel)


@each_kernel
@pytest.mark.parametrize("code", CODES)
def test_every_finite_code_is_read_exactly(kernel, code):
    twin = Twin(Spec(f"{code}/tensor", S=1, H=1, D=256), 1)
    codes = np.arange(256, dtype=np.uint8).view(twin.spec.dtype)
    codes[~np.isfinite(codes.astype(F32))] = 0
    twin.codes[0][...] = twin.codes[1][...] = codes
    query = np.eye(256, dtype=F16)[None, None]  # Head i's only logit is code i.
    batch = Batch(query, twin, np.array([[0]]), np.array([1]))
    output, lse = batch.run(kernel, scale=1.0, return_lse=True)
    np.testing.assert_array_equal(np.asarray(output, F32)[0, 0, 0], codes.astype(F32))
    np.testing.assert_allclose(lse.ravel(), codes.astype(F32), rtol=1e-6, atol=2e-6)


@each_kernel
def test_every_fp4_code_is_read_exactly_with_every_scale(rng, kernel):
    twin = Twin(Spec("NVFP4", S=1, H=1, D=256), 8)
    for codes, scales in zip(twin.codes, twin.scales):
        nibbles = rng.permuted(np.tile(np.arange(16, dtype=np.uint8), (128, 1)), axis=1)
        codes[...] = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(codes.shape)
        scales.view(np.uint8)[...] = (rng.permutation(128) % 127).reshape(scales.shape)
    key, value = (x[:, 0] for x in reference.load(twin, np.arange(8), dtype=F32))
    query = np.tile(np.eye(256, dtype=F16), (8, 1, 1, 1))  # Head i's only logit is K's value i.
    batch = Batch(query, twin, np.arange(8)[:, None], np.ones(8, int))
    output, lse = batch.run(kernel, scale=1.0, return_lse=True)
    np.testing.assert_array_equal(np.asarray(output, F32)[:, 0, 0], value)
    np.testing.assert_allclose(lse[:, 0], key, rtol=1e-6, atol=2e-6)


@each_kernel
@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("gain", [2.0**-17, 2.0**40])
def test_magnitudes_outside_float16(rng, kernel, code, gain):
    batch = make_batch(rng, BASE.but(format=f"{code}/token"), gain=gain)
    batch.query = (batch.query.astype(F32) * gain).astype(BF16)
    batch.check(kernel, scale=0.2 / gain)


@pytest.mark.long_context
@each_kernel
@pytest.mark.parametrize(
    "lengths",
    [[9000], [3, 2500, 0, 700], [*range(90), 1500], [2] * 1100, [300, 290, 280]],
    ids=["one", "uneven", "many", "short", "even"],
)
@pytest.mark.parametrize(("format", "group"), [("bf16", 2), ("e4m3/token", 11)])
def test_any_split_of_the_work_is_right_and_repeatable(rng, kernel, format, group, lengths):
    batch = make_batch(rng, BASE.but(format=format, H=4, D=16), lengths, group=group)
    assert_bytes(batch.check(kernel), batch.run(kernel, return_lse=True))


@pytest.mark.long_context
@each_prefill_kernel
@pytest.mark.parametrize("T", [40, 300])
def test_a_chunk_on_a_long_context_is_split(rng, kernel, T):
    make_batch(rng, BASE.but(D=16), lengths=[9000], T=T, group=2).check(kernel)


@each_kernel
@pytest.mark.parametrize("format", ["bf16", "e5m2/token", "int8/block"])
def test_unwritten_bytes_do_not_change_the_result(rng, kernel, format):
    batch = make_batch(rng, BASE.but(format=format), T=2)
    before = batch.check(kernel)
    for array in batch.twin.moving:
        rows = array.view(np.uint8)
        rows[(rows == 0xFF).all(-1)] = 0
    assert_bytes(batch.check(kernel), before)


@each_kernel
@pytest.mark.parametrize("T", [2, 50])
def test_wild_tables_and_lengths(rng, kernel, T):
    batch = make_batch(rng, lengths=[96] * 8, T=T)
    batch.tables[0, 1:5] = [-1, batch.twin.num_blocks, 2**31 - 1, -(2**31)]
    batch.tables[1, :] = -1
    batch.tables[2, 0] = 2**28  # Its slots wrap to 0 in 32 bits.
    batch.tables[3, :4] = batch.tables[4, :4]  # A shared prefix.
    batch.tables = batch.tables[:, :6]
    batch.lengths[4:] = [97, 2**31 - 1, -1, -(2**31)]
    batch.check(kernel)
    batch.check(kernel, window=20, sinks=np.arange(6, dtype=F32))


@each_kernel
@pytest.mark.parametrize(("format", "padding"), [("bf16", 24), ("bf16", 3), ("e4m3", 8)])
def test_padded_pages(rng, kernel, format, padding):
    batch = make_batch(rng, BASE.but(format=format))
    query, cache, tables, lengths = batch.arguments()
    pages = (np.asarray(x).reshape(len(x), -1) for x in cache.arrays)
    padded = (np.pad(x, [(0, 0), (0, padding)], constant_values=np.nan) for x in pages)
    cache = jaxkv.wrap(cache.spec, *padded)
    assert_close(jitted(kernel)(query, cache, tables, lengths), batch.expected())


@pytest.mark.gpu
@pytest.mark.large
def test_blocks_past_4_gib(rng):
    batch = make_batch(rng, BASE.but(layout="KV_FIRST"))
    query, small, tables, lengths = batch.arguments()
    first, blocks = 2**20, np.arange(small.num_blocks)  # K and V take 2 GiB each before them.
    transfer = jax.jit(jaxkv.transfer_blocks, donate_argnums=1)
    cache = transfer(small, jaxkv.allocate_like(small, first + len(blocks)), blocks, first + blocks)
    tables = np.where(tables < 0, -1, first + tables)
    for kernel in KERNELS:
        assert_close(jitted(kernel)(query, cache, tables, lengths), batch.expected())


@pytest.mark.long_context
@each_kernel
@pytest.mark.parametrize("format", ["bf16", "f16", "e4m3/token", "int8/head"])
def test_errors_are_within_twice_those_of_plain_bfloat16_attention(rng, kernel, format):
    T = 8 if kernel == "decode" else 128
    batch = make_batch(rng, BASE.but(format=format, D=128), lengths=[1000], T=T, group=2)
    batch.query = (batch.query.astype(F32) * 4).astype(BF16)
    key, value = (x[None] for x in reference.load(batch.twin, batch.slots(0), dtype=BF16))
    causal = np.tri(1000, dtype=bool)[None, None, -T:]
    plain = jax.nn.dot_product_attention(batch.query, key, value, mask=causal)
    ours, theirs = (np.asarray(x, F32) - batch.expected() for x in (batch.run(kernel), plain))
    assert np.linalg.norm(ours) <= 2 * np.linalg.norm(theirs)
    assert np.abs(ours).max() <= 2 * np.abs(theirs).max()


@pytest.mark.long_context
@each_kernel
@given(
    format=st.sampled_from(
        ["bf16", "f16", "NVFP4", *map("/".join, itertools.product(CODES, PERS))]
    ),
    layout=st.sampled_from(list(LAYOUTS)),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 5), st.integers(1, 32)),
    rows=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 70)), min_size=1, max_size=6),
    T=st.none() | st.integers(1, 9),
    group=st.integers(1, 9),
    window=st.none() | st.integers(1, 200),
    options=st.sets(st.sampled_from(["sinks", "mask", "soft_cap", "batch_invariant"])),
    seed=st.integers(0, 2**32),
)
def test_random_calls(kernel, format, layout, sizes, rows, T, group, window, options, seed):
    rng, (S, H, steps), (lengths, counts) = np.random.default_rng(seed), sizes, zip(*rows)
    spec = fit(Spec(format, layout, S=S, H=H, D=8 * steps))
    if format == "NVFP4":
        spec = spec.but(layout=layout if layout in FP4_LAYOUTS else "NHD", D=-(-steps // 2) * 16)
    unread = None if "mask" in options else window
    batch = make_batch(rng, spec, lengths, T or counts, group, window=unread, padding=not T)
    choices = {
        "sinks": rng.normal(size=H * group).astype(F32),
        "mask": rng.random((*batch.query.shape[:-2], T or 40)) < 0.7,
        "soft_cap": 2.0,
        "batch_invariant": True,
    }
    batch.check(kernel, window=window, **{name: choices[name] for name in options})
