"""`select` against the float64 model, with each kernel."""

import numpy as np
import pytest
import reference
from helpers import assert_bytes
from hypothesis import given
from hypothesis import strategies as st
from indexer_helpers import KERNELS, Batch, each_kernel, keys_of, make_batch
from reference import BF16, E4M3, F16, F32

WILD = [-1, -2, 2**31 - 1, -(2**31)]


@each_kernel
def test_counts_that_leave_nothing_or_too_little(rng, kernel):
    batch = make_batch(rng, lengths=[9, 9, 9])
    batch.counts[:, 0] = -1, 0, 1
    assert batch.run(2, kernel).tolist() == [[[-1, -1]], [[-1, -1]], [[0, -1]]]


@each_kernel
def test_worked_scores(rng, kernel):
    """Heads read columns 0 and 1, with weights 2 and -1. The scores are 2, 0, -1, 3, 2 and 0."""
    batch = make_batch(rng, keys_of("bf16", S=4, D=32), [6], T=1, heads=2, dtype=BF16)
    keys = np.zeros((6, 1, 32), F32)
    keys[:, 0, :2] = [1, -9], [-9, -9], [0, 1], [4, 5], [2, 2], [0, 0]
    reference.store(batch.twin, batch.slots(0, range(6)), keys)
    batch.query[...], batch.weights[...] = np.eye(2, 32), [2, -1]
    assert batch.run(2, kernel).ravel().tolist() == [0, 3]
    assert batch.run(4, kernel).ravel().tolist() == [0, 1, 3, 4]


@each_kernel
@pytest.mark.parametrize(
    ("spec", "dtype", "heads"),
    [
        (keys_of("INDEX_FP8", S=64), E4M3, 64),
        (keys_of("INDEX_FP8", S=3), BF16, 32),
        (keys_of("INDEX_FP8", S=1), E4M3, 5),
        (keys_of("INDEX_MXFP8", S=16), E4M3, 64),
        (keys_of("INDEX_MXFP8", S=7), F16, 17),
        (keys_of("INDEX_FP4", S=256), BF16, 64),
        (keys_of("INDEX_FP4", S=2), E4M3, 32),
        (keys_of("bf16"), BF16, 64),
        (keys_of("bf16", S=5, D=96), E4M3, 8),
        (keys_of("f16", D=64), BF16, 1),
        (keys_of("e4m3", D=32), E4M3, 64),
        (keys_of("e4m3", layout="HEAD_MAJOR"), F16, 63),
    ],
    ids=str,
)
def test_formats_on_tensor_cores(rng, kernel, spec, dtype, heads):
    make_batch(rng, spec, T=2, heads=heads, dtype=dtype).check(40, kernel)


@pytest.mark.parametrize(
    ("spec", "dtype", "heads"),
    [
        (keys_of("INDEX_FP4", S=3), F32, 4),
        (keys_of("INDEX_FP8"), E4M3, 70),
        (keys_of("f32", D=1), BF16, 3),
        (keys_of("e5m2", D=37), F16, 3),
        (keys_of("bf16", D=272), F16, 18),
        (keys_of("bf16", D=32, layout="X_PACKED"), BF16, 2),
    ],
    ids=str,
)
def test_formats_without_them(rng, spec, dtype, heads):
    make_batch(rng, spec, T=2, heads=heads, dtype=dtype).check(40)


@each_kernel
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_a_flat_batch_of_prompts_and_decodes(rng, kernel, dtype):
    lengths, tokens = [25, 700, 0, 90, 513, 3], [25, 1, 0, 13, 4, 5]
    positions = make_batch(rng, None, lengths, tokens, dtype=dtype, padding=3).check(32, kernel)
    assert (positions[-3:] == -1).all()


@each_kernel
def test_counts_in_any_order_and_a_wide_table(rng, kernel):
    batch = make_batch(rng, keys_of(S=64), lengths=[900, 2], T=5)
    batch.counts[0] = 0, 900, 128, -7, 129
    batch.tables = np.pad(batch.tables, [(0, 0), (0, 120)], constant_values=-1)
    batch.check(150, kernel)


@pytest.mark.large
@each_kernel
@pytest.mark.parametrize(
    ("format", "dtype"), [("INDEX_FP8", E4M3), ("INDEX_FP4", BF16), ("bf16", BF16)], ids=str
)
def test_long_sequences(rng, kernel, format, dtype):
    lengths = [70001, 5, 33000, 2048, 2049, 9000]
    make_batch(rng, keys_of(format, S=64), lengths, T=2, dtype=dtype).check(2048, kernel)


@pytest.mark.large
@each_kernel
def test_more_tokens_than_one_round_takes(rng, kernel):
    make_batch(rng, None, [1500, 40, 1100], [1400, 1, 900], heads=8, padding=9).check(64, kernel)


@each_kernel
def test_wild_tables_and_counts(rng, kernel):
    batch = make_batch(rng, keys_of(S=4), lengths=[150] * 4, T=3)
    batch.tables[:, rng.permutation(30)[:5]] = [*WILD, batch.twin.num_blocks]
    batch.tables[1] = -1
    batch.counts[:, 1] = WILD
    batch.check(140, kernel)


@each_kernel
def test_wild_offsets_touch_nothing_outside(rng, kernel):
    batch = make_batch(rng, lengths=[40, 9, 70], T=[14, 3, 4])
    for starts in ([0, 20, 2, 21], [5, 5, 9, 99], WILD, [21, 14, 7, 0], [0, -1, 3, 2**31 - 1]):
        batch.starts = np.array(starts, np.int32)
        positions = batch.run(8, kernel)
        assert ((positions >= -1) & (positions < batch.counts[:, None])).all()


@each_kernel
@pytest.mark.parametrize(
    ("format", "dtype"),
    [("INDEX_FP8", E4M3), ("INDEX_MXFP8", BF16), ("INDEX_FP4", BF16), ("bf16", BF16)],
    ids=str,
)
def test_a_key_or_a_query_that_holds_nan_is_alone_in_its_effect(rng, kernel, format, dtype):
    batch = make_batch(rng, keys_of(format), lengths=[50], T=3, dtype=dtype)
    blocks, offsets = np.divmod(batch.slots(0, [0, 17, 49]), 16)
    batch.twin.moving[-1].view(np.uint8)[0, blocks[1:], offsets[1:]] = 0xFF
    batch.twin.moving[-(format == "INDEX_FP4")].view(np.uint8)[0, blocks[0], offsets[0], 0, :2] = (
        0xFF
    )
    batch.query[0, 1, 5, 7] = np.nan
    positions = batch.check(50, kernel)[0]
    assert (positions[1] == -1).all()
    assert set(range(50)) - set(positions[2]) == {0, 17, 49}


@each_kernel
@pytest.mark.parametrize("format", ["INDEX_FP8", "INDEX_MXFP8", "INDEX_FP4"])
def test_magnitudes_beyond_float16(rng, kernel, format):
    batch = make_batch(rng, keys_of(format), lengths=[200], T=2, dtype=BF16)
    sizes = np.exp2(rng.integers(-40, 40, batch.weights.shape), dtype=F32)
    batch.query = (batch.query.astype(F32) * sizes[..., None]).astype(BF16)
    batch.weights /= sizes
    slots = np.arange(batch.twin.num_slots)
    reference.store(
        batch.twin, slots, reference.load(batch.twin, slots, dtype=F32) * F32.type(2**30)
    )
    batch.check(30, kernel)


@each_kernel
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_the_query_keeps_its_last_bit(rng, kernel, dtype):
    """Key i picks column i of the query, whose columns rise by the least step of its type."""
    batch = make_batch(rng, lengths=[100], heads=1, dtype=dtype)
    reference.store(batch.twin, batch.slots(0, range(100)), np.eye(100, 128, dtype=F32))
    ones = np.ones(128, dtype).view(f"u{dtype.itemsize}")
    batch.query[...], batch.weights[...] = (ones + np.arange(128, dtype=ones.dtype)).view(dtype), 1
    assert batch.run(3, kernel).ravel().tolist() == [97, 98, 99]


@each_kernel
@pytest.mark.parametrize(
    ("format", "dtype"), [("INDEX_FP8", E4M3), ("INDEX_FP4", BF16), ("bf16", BF16)], ids=str
)
def test_rounded_scores_choose_the_best_within_rounding(rng, kernel, format, dtype):
    batch = make_batch(rng, keys_of(format), lengths=[900, 500], dtype=dtype, exact=False)
    tolerance = 3e-3 if dtype == E4M3 else 1e-4  # FP8 tensor cores add with fewer bits.
    for scores, chosen in zip(batch.scores()[:, 0], batch.run(200, kernel)[:, 0]):
        assert chosen[0] >= 0 and (np.diff(chosen) > 0).all()
        slack = tolerance * scores[scores > -np.inf].std()
        assert scores[chosen].min() >= np.delete(scores, chosen).max() - slack


@each_kernel
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_a_tokens_choice_does_not_depend_on_the_batch(rng, kernel, dtype):
    """All heads are alike, and keys are shuffles of one vector, so rounding alone ranks them."""
    batch = make_batch(rng, None, [70, 400, 30], [3, 15, 1], dtype=dtype, exact=False)
    values = np.exp2(rng.uniform(-8, 8, 128)).astype(F32)
    keys = rng.permuted(np.tile(values, (400, 1)), axis=1)
    reference.store(batch.twin, batch.slots(1, range(400)), keys)
    batch.query[3:18] = 1.375
    together = batch.run(100, kernel)
    tables = np.pad(batch.tables[1:2], [(0, 0), (0, 600)], constant_values=-1)
    for token in (3, 10, 17):
        query, weights, counts = (
            x[None, [token]] for x in (batch.query, batch.weights, batch.counts)
        )
        alone = Batch(query, weights, batch.twin, tables, counts)
        assert_bytes(alone.run(100, kernel)[0, 0], together[token])


@given(
    st.integers(0, 2**32),
    st.sampled_from(KERNELS),
    st.sampled_from([(keys_of(S=8), E4M3), (keys_of("INDEX_FP4", S=5), BF16)]),
)
def test_drawn_flat_batches(seed, kernel, kind):
    rng, (spec, dtype) = np.random.default_rng(seed), kind
    batch = make_batch(rng, spec, [280] * 4, [4] * 4, heads=4, dtype=dtype)
    batch.starts[1:] = np.sort(rng.integers(17, size=4))
    batch.counts[:] = rng.integers(-20, rng.integers(1, 330), 16)
    batch.tables[rng.random(batch.tables.shape) < rng.choice([0, 0.1, 0.9])] = -1
    batch.check(24, kernel)
