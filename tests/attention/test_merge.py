"""`merge_attention` gives attention over the union of its parts' keys."""

import jax
import numpy as np
import pytest
from attention_helpers import assert_close, make_batch
from jax.experimental import checkify
from reference import BF16, F16, F32

import jaxkv


def part(output, lse, dtype=F32):
    return np.full((1, 4), output, dtype), np.full(1, lse, F32)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([(0, -np.inf), (0, -np.inf)], (0, -np.inf)),
        ([(0, -np.inf), (5, -1e5)], (5, -1e5)),
        ([(np.nan, -np.inf), (5, 0)], (5, 0)),
        ([(2, 0), (6, np.log(3))], (5, np.log(4))),
        ([(0, 3e38), (6, 10)], (0, 3e38)),
        ([(np.inf, -np.inf)], (0, -np.inf)),
        ([(0, np.inf), (6, 10)], (0, np.inf)),
        ([(7, 2)], (7, 2)),
    ],
    ids=str,
)
def test_worked_values(parts, expected):
    for merge in (jaxkv.merge_attention, jax.jit(jaxkv.merge_attention)):
        for actual, wanted in zip(merge(*(part(*x) for x in parts)), part(*expected), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-6, strict=True)


def test_padding_makes_no_nan_in_passing():
    merge = checkify.checkify(jaxkv.merge_attention, errors=checkify.float_checks)
    error, (output, _) = merge(part(0, -np.inf), part(0, -np.inf))
    assert error.get() is None and not output.any()


def test_the_gradient_of_equal_parts():
    def first(lses):
        return jaxkv.merge_attention((np.ones(1), lses[0]), (np.zeros(1), lses[1]))[0][0]

    np.testing.assert_allclose(jax.grad(first)(np.zeros(2, F32)), [0.25, -0.25])


def test_the_first_output_gives_the_dtype():
    output, lse = jaxkv.merge_attention(part(2, 0, BF16), part(4, 0, F16), part(6, 0))
    assert (output.dtype, lse.dtype, output.tolist()) == (BF16, F32, [[4] * 4])


def test_three_shares_of_the_blocks_with_the_sinks_in_one(rng):
    batch = make_batch(rng, T=[0, 1, 5, 64, 3], dtype=F32, padding=2)
    sinks, tables, parts = rng.normal(size=6).astype(F32), batch.tables, []
    expected, expected_lse = batch.expected(sinks=sinks, return_lse=True)
    for share in range(3):
        batch.tables = np.where(np.arange(tables.shape[1]) % 3 == share, tables, -1)
        parts.append(batch.run(sinks=sinks if share == 1 else None, return_lse=True))
    output, lse = jaxkv.merge_attention(*parts)
    assert_close(output, expected)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-5)


@pytest.mark.parametrize(
    ("parts", "error", "words"),
    [
        ([], TypeError, "pair"),
        (part(1, 1), TypeError, "pair"),
        ([[part(1, 1), part(1, 1)]], TypeError, r"\*parts"),
        ([part(1, 1, np.int32)], TypeError, "floats"),
        ([part(1, 1), (np.ones((1, 3)), np.ones(1))], ValueError, r"parts\[1\]"),
        ([(np.ones((1, 4)), np.ones((1, 1)))], ValueError, "last axis"),
    ],
)
def test_refusals(parts, error, words):
    with pytest.raises(error, match=words):
        jaxkv.merge_attention(*parts)
