"""`top_k` is exact, whatever the scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_bytes, random_bytes
from hypothesis import given
from hypothesis import strategies as st
from reference import BF16, E4M3, F16, F32
from reference import indexer as model

from jaxkv import sparse

top_k = jax.jit(sparse.top_k, static_argnums=1)


def check(scores, k):
    assert_bytes(top_k(scores, k), model.top_k(scores, k))


def rows_of_every_kind(rng, n):
    """Scores that end the radix passes early and late, and that fill the warps' lists."""
    normal, steps = rng.standard_normal(n), np.arange(n)
    kinds = [
        normal,
        normal + 1000,
        -np.exp(20 * normal.clip(-4, 4)),
        np.sort(normal),
        np.sort(normal)[::-1],
        normal.round(),
        1 + rng.integers(300, size=n) * 2.0**-23,
        rng.integers(-40, 40, n) * 2.0**-149,
        rng.choice([0.0, -0.0], n),
        rng.choice([np.inf, -np.inf, np.nan, 1], n),
        np.where(steps % 97 == 5, normal, -np.inf),
        np.full(n, np.nan),
    ]
    return np.stack([*np.array(kinds, F32), random_bytes(rng, n, F32)])


def test_thousands_of_scores_in_one_bucket():
    scores = np.zeros((2, 20000), F32)
    scores[0], scores[1, -1] = 1 + np.arange(20000) * 2.0**-23, 1
    expected = [list(range(17952, 20000)), [*range(2047), 19999]]
    assert top_k(scores, 2048).tolist() == expected


@pytest.mark.parametrize(
    ("scores", "k", "expected"),
    [
        ([3, 9, 1, 7], 2, [1, 3]),
        ([5, 5, 6, 5], 3, [0, 1, 2]),
        ([-0.0, 0.0, -0.0, 0.0], 3, [0, 1, 2]),
        ([np.nan, -np.inf, -3e38, np.inf, -np.nan], 4, [2, 3, -1, -1]),
        ([1e-45, 0, 3e-45, -1e-45], 2, [0, 2]),
        ([2], 3, [0, -1, -1]),
    ],
)
def test_worked_values(scores, k, expected):
    assert sparse.top_k(np.array(scores, F32), k).tolist() == expected


@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (33, 40), (1000, 1), (1000, 999), (8191, 2048), (9000, 8500)]
)
def test_rows_of_every_kind(rng, n, k):
    check(rows_of_every_kind(rng, n), k)


def test_rows_that_eight_thread_blocks_share(rng):
    check(rows_of_every_kind(rng, 33001)[[0, 4, 5, 6, 10]], 2048)


@pytest.mark.large
@pytest.mark.parametrize(("copies", "n"), [(1, 1_000_003), (4, 131072), (24, 40000)])
def test_long_rows(rng, copies, n):
    check(np.concatenate([rows_of_every_kind(rng, n) for _ in range(copies)]), 2048)


@pytest.mark.parametrize("dtype", [BF16, F16, E4M3, np.float64], ids=lambda x: np.dtype(x).name)
def test_every_float_type(rng, dtype):
    near_one = 1 + rng.integers(50, size=3001) * float(jnp.finfo(dtype).eps)
    few = rng.choice([0.0, -0.0, -np.inf, np.nan, -1], 3001, p=[0.02, 0.02, 0.45, 0.45, 0.06])
    scores = np.stack([random_bytes(rng, 3001, dtype), near_one.astype(dtype), few.astype(dtype)])
    with jax.enable_x64(dtype == np.float64):
        for k in (70, 2900):
            check(scores, k)


@given(st.integers(0, 2**32), st.sampled_from([(70, 8), (2100, 512)]), st.integers(0, 32))
def test_scores_that_differ_only_in_drawn_bits(seed, sizes, num_bits):
    rng = np.random.default_rng(seed)
    varying = np.uint32(sum(1 << int(bit) for bit in rng.permutation(32)[:num_bits]))
    shared, own = (random_bytes(rng, (2, n), np.uint32) for n in (1, sizes[0]))
    check((shared ^ (own & varying)).view(F32), sizes[1])


@pytest.mark.parametrize(("shape", "k"), [((2, 3, 9), 4), ((0, 9), 4), ((2, 0), 4), ((2, 9), 0)])
def test_leading_and_empty_axes(rng, shape, k):
    check(rng.standard_normal(shape, F32), k)


def test_vmap_is_one_call(rng):
    scores = rng.standard_normal((3, 50, 2), F32)
    mapped = jax.jit(jax.vmap(lambda x: sparse.top_k(x, 7), in_axes=2))
    assert_bytes(mapped(scores), model.top_k(np.moveaxis(scores, 2, 0), 7))
    assert "while" not in mapped.lower(scores).as_text()


def test_gradients_pass_through_what_is_chosen():
    gradient = jax.grad(lambda x: x[sparse.top_k(x, 2)].sum())(jnp.array([1.0, 5, 2, 4]))
    assert gradient.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("scores", "k", "error", "words"),
    [
        (np.arange(4), 2, TypeError, "scores must be floats"),
        (np.float32(1), 1, ValueError, "scores must be"),
        (np.ones(4, F32), -1, ValueError, "k must be"),
        (np.ones(4, F32), 2.0, TypeError, "k must be a static integer"),
    ],
)
def test_refusals(scores, k, error, words):
    with pytest.raises(error, match=words):
        sparse.top_k(scores, k)
