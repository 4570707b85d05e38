"""`attend` on a cache without V, against float64 attention and known results."""

import itertools

import jax
import numpy as np
import pytest
import reference
from attention_helpers import ON_GPU, Batch, assert_close, jitted, make_batch, random_trees
from helpers import assert_bytes
from latent_helpers import (
    KERNELS,
    Case,
    each_fast_kernel,
    each_kernel,
    in_turn,
    latent,
    mla,
    on_any_kernel,
    with_any_scales,
)
from reference import BF16, F16, F32

import jaxkv

RAGGED = [0, 1, 37, 2, 20]
MODELS = [
    Case(latent(), 16, 1),
    Case(latent(S=16), 128, 2, "sinks"),
    Case(latent(D=640, S=128), 17, RAGGED, "window soft_cap"),
    Case(latent("f16", 512, S=1), 64, 3, "mask", F16),
    Case(latent("e4m3", S=48, L=2), 1, 70, "layer sinks"),
    Case(latent("e4m3/token", 640, S=7), 16, [1] * 5, "batch_invariant"),
    Case(latent("DSV32_656", L=2), 128, 1, "layer soft_cap"),
    Case(latent("DSV32_656", S=5), 16, RAGGED, "mask window"),
    Case(latent("DSV4_584"), 64, [0, 1, 3, 2, 4], "window sinks"),
    Case(latent("DSV4_528", S=3), 17, 4, "batch_invariant"),
    Case(latent("DSV41_528", S=7), 16, RAGGED, "sinks"),
    Case(latent("DSV41_288", L=2), 64, 2, "layer window"),
    Case(latent("NVFP4", 640, S=16), 16, 1),
]
"""The rows of real models, which both tensor-core kernels serve."""

OTHERS = [
    Case(latent("DSV4_584", S=9, L=2), 1, RAGGED, "layer", value_dim=448),
    Case(latent("e5m2/tensor", 512, S=32), 32, 2, "sinks", value_dim=256),
    Case(latent("DSV32_656"), 3, RAGGED, "mask sinks window", F32),
    Case(latent("int8/block", S=16), 16, 1, "soft_cap", value_dim=576),
    Case(latent("INDEX_FP8"), 64, 1, value_dim=128),
    Case(latent("f32", S=16), 17, 2, "window batch_invariant", F32),
    Case(latent("INDEX_FP4", S=6), 4, RAGGED, value_dim=96),
    Case(latent("INDEX_MXFP8", S=16), 16, 3, "mask", F16, value_dim=64),
    Case(latent("bf16", 77, S=3), 5, RAGGED, "sinks soft_cap", value_dim=41),
    Case(latent("int8/head", 320, S=16, H=2, layout="HND"), 6, 2, value_dim=256),
    Case(latent("bf16", layout="X_PACKED", S=16), 16, 1),
]


@pytest.mark.parametrize(
    ("kernel", "case"), [*itertools.product(KERNELS[:2], MODELS), *on_any_kernel(OTHERS)], ids=str
)
def test_formats_sizes_and_keywords(rng, kernel, case):
    spec, T, flat = case.spec, case.tokens, np.ndim(case.tokens)
    left = 50 if "window" in case.options and "mask" not in case.options else None
    group = case.heads // spec.H
    batch = make_batch(rng, spec, T=T, group=group, dtype=case.dtype, window=left, padding=3 * flat)
    if spec.format == "DSV32_656":
        with_any_scales(rng, batch.twin)
    mask = random_trees(rng, [*T, 3], 24) if flat else rng.random((5, T, T)) < 0.7
    batch.check(kernel, **case.keywords(rng, window=50, mask=mask))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        *(("latent", latent("bf16", D)) for D in (512, 576, 640)),
        *(("latent", latent(*x)) for x in (("DSV4_584",), ("DSV32_656",), ("int8/token", 640))),
        *(("latent_sm80", latent(format)) for format in ("bf16", "f16", "DSV32_656")),
    ],
    ids=str,
)
def test_every_instance_of_the_latent_kernels(rng, kernel, spec):
    """A chunk that goes round the buffers, beside a decode that is split."""
    dtype = F16 if spec.format == "f16" else BF16
    make_batch(rng, spec, [200, 70], [5, 1], 16, dtype, padding=1).check(kernel, **mla(spec))


@pytest.mark.long_context
@each_fast_kernel
@pytest.mark.parametrize(
    ("format", "heads", "lengths", "T"),
    [
        ("bf16", 16, [3, 2500, 0, 700, *range(60, 70)], 1),
        ("DSV32_656", 65, [1100, 70], [3, 1]),
        ("e4m3/token/pow2", 16, [900, 5, 1300, 2000, 64], [1, 0, 9, 4, 1]),
    ],
    ids=["decodes", "drafts", "mixed"],
)
def test_split_keys_are_right_and_repeatable(rng, kernel, format, heads, lengths, T):
    batch = make_batch(rng, latent(format), lengths, T, heads)
    batch.query *= 2
    options = mla(batch.twin.spec) | {"sinks": rng.normal(6, 2, heads).astype(F32)}
    assert_bytes(batch.check(kernel, **options), batch.run(kernel, return_lse=True, **options))


@pytest.mark.long_context
@each_fast_kernel
def test_more_sequences_than_multiprocessors(rng, kernel):
    lengths = rng.integers(0, 9, 300).tolist()
    make_batch(rng, latent(S=4), lengths, group=2).check(kernel, **mla(latent()))


@each_kernel
def test_wild_tables_and_lengths(rng, kernel):
    batch = make_batch(rng, latent(S=16), lengths=[96] * 8, T=2, group=4)
    batch.tables[0, 1:5] = [-1, batch.twin.num_blocks, 2**31 - 1, -(2**31)]
    batch.tables[1, :] = -1
    batch.tables[2, 0] = 2**28  # Its slots wrap to 0 in 32 bits.
    batch.tables[3, :4] = batch.tables[4, :4]  # A shared prefix.
    batch.tables = batch.tables[:, :6]
    batch.lengths[4:] = [97, 2**31 - 1, -1, -(2**31)]
    batch.check(kernel, **mla(latent()))


@each_fast_kernel
def test_padded_pages(rng, kernel):
    batch = make_batch(rng, latent(S=16), group=16)
    query, cache, tables, lengths = batch.arguments()
    pages = np.asarray(cache.arrays[0]).reshape(cache.num_blocks, -1)
    cache = jaxkv.wrap(cache.spec, np.pad(pages, [(0, 0), (0, 24)], constant_values=np.nan))
    actual = jitted(kernel)(query, cache, tables, lengths, **mla(latent()))
    assert_close(actual, batch.expected(**mla(latent())))


def with_rows(sequences, T=1, format="bf16"):
    """Each sequence is an array that broadcasts to its `[length, D]` rows. The query is 0."""
    spec = latent(format)
    batch = make_batch(np.random.default_rng(0), spec, list(map(len, sequences)), T, group=1)
    for row, values in enumerate(sequences):
        rows = np.broadcast_to(np.asarray(values, F32), (len(values), spec.D))
        reference.store(batch.twin, batch.slots(row), rows)
    batch.query[...] = 0
    return batch


@each_kernel
def test_columns_past_value_dim_count_in_the_logits_alone(kernel):
    rows = np.zeros((2, 576))
    rows[1, [0, 575]] = 1, 4
    batch = with_rows([rows])
    batch.query[..., 575] = 6
    output = np.asarray(batch.run(kernel, scale=192**-0.5, value_dim=512), F32)
    np.testing.assert_allclose(output, 0.84967 * np.eye(512)[None, None, :1], rtol=2**-8)


@pytest.mark.long_context
@pytest.mark.parametrize(("kernel", "format"), in_turn(["DSV4_584", "e4m3", "bf16"]))
def test_a_sink_counts_once_however_the_keys_are_split(kernel, format):
    batch = with_rows([np.ones((4096, 1))], format=format)
    batch.query = batch.query.repeat(3, -2)
    sinks = np.array([np.log(4096), -np.inf, 3e38], F32)
    output, lse = batch.run(kernel, sinks=sinks, return_lse=True, **mla(latent()))
    np.testing.assert_allclose(np.asarray(output, F32)[0, 0].T, [[0.5, 1, 0]] * 512, rtol=2**-8)
    np.testing.assert_allclose(lse.ravel(), [np.log(8192), np.log(4096), 3e38], rtol=1e-6)


@each_fast_kernel
def test_a_nan_stays_in_its_sequence_and_huge_logits_give_the_mean(kernel):
    ordinary = np.ones((200, 576))
    ordinary[:, :512] = np.tile([1, 2, 4, 8], 50)[:, None]
    batch = with_rows([[[2]] * 5, [[1]] * 69 + [[np.nan]], ordinary], T=[5, 70, 1])
    batch.query[-1, :, 512:] = -786432 / 64
    output = np.asarray(batch.run(kernel, scale=1.0, value_dim=512), F32)
    np.testing.assert_allclose(output[:5], 2, rtol=2**-8)
    assert np.isnan(output[74]).all()
    np.testing.assert_allclose(output[75], 3.75, rtol=2**-7)


@pytest.mark.long_context
@pytest.mark.parametrize(
    ("kernel", "case"),
    in_turn(
        [
            Case(latent(), 16, 20),
            Case(latent("DSV32_656"), 17, 9, "window sinks"),
            Case(latent("DSV4_584"), 2, 9, "soft_cap"),
        ]
    ),
    ids=str,
)
def test_batch_invariant_bytes_alone_in_a_batch_and_in_a_chunk(rng, kernel, case):
    """The chunk crosses position 2,048, and the other sequence is longer."""
    T = case.tokens
    chunk = make_batch(rng, case.spec, [2044 + T, 2500], [T, 1], case.heads, BF16)
    chunk.query *= 2
    options = case.keywords(rng, window=1500) | {"batch_invariant": True}
    expected = jax.device_get(chunk.check(kernel, **options))

    def decode(tokens, width):
        rows, lengths = np.array([0] * T + [1]), np.array([*range(2045, 2045 + T), 2500])
        tables = np.pad(chunk.tables, [(0, 0), (0, width)], constant_values=-1)[rows]
        batch = Batch(chunk.query[tokens, None], chunk.twin, tables[tokens], lengths[tokens])
        return [np.asarray(x)[:, 0] for x in batch.run(kernel, return_lse=True, **options)]

    many = np.arange(600 if ON_GPU else 3) % (T + 1), 0  # so many that no sequence is split
    for tokens, width in (([T - 1], 0), ([0], 0), (np.arange(T + 1)[::-1], 500), many):
        assert_bytes(decode(tokens, width), [x[tokens] for x in expected])
