"""Random hot buffers and selections, and a comparison of `swap_in` with the sequential model."""

import functools

import jax
import numpy as np
from helpers import assert_same, distinct, make
from reference import sparse as model

from jaxkv import sparse

OUTSIDE = [-1, -2, 2**30, 2**31 - 1, -(2**31)]


def random_hot(rng, requests, entries, length, *, layers=None, pool=None, lru=np.int32):
    """Entries in any order, some of them empty, at any slots of the pool."""
    shape = (requests,) if layers is None else (layers, requests)
    tokens = rng.random((*shape, length)).argsort()[..., :entries]
    tokens[rng.random(tokens.shape) < 0.1] = -1
    order = rng.random(tokens.shape).argsort()
    count = requests * (entries + 1)
    slots = distinct(rng, pool or count, count).reshape(requests, -1)
    return sparse.HotBuffer(tokens.astype(np.int32), order.astype(lru), slots)


def random_indices(rng, limit, *shape):
    """Mostly below `limit`, with repeats."""
    indices = rng.integers(limit, size=shape)
    outside = rng.choice([limit, *OUTSIDE], shape)
    return np.where(rng.random(shape) < 0.1, outside, indices).astype(np.int32)


def assert_same_results(actual, expected):
    """As `assert_same`, whatever the types of the named tuples."""

    def plain(results):
        return [tuple(x) if isinstance(x, tuple) else x for x in results]

    assert_same(plain(actual), plain(expected))


def check_swap_in(rng, spec, host_spec=None, *, entries=9, width=4, group_size=1, jit=True):
    """Three steps of a long, a padded, a short and another long row, out of four requests."""
    host_spec, length = host_spec or spec, 3 * entries + 2
    cache, twin = make(rng, spec, 4 * (entries + 1) // spec.S + 2)
    host, host_twin = make(rng, host_spec, length // host_spec.S + 1, "pinned_host")
    hot = expected_hot = random_hot(rng, 4, entries, length, layers=spec.L, pool=twin.num_slots)
    host_slots = random_indices(rng, host_twin.num_slots, 4, length)
    lengths, requests = np.array([length, length, entries, entries + 1]), np.array([2, -1, 3, 0])
    swap_in = functools.partial(sparse.swap_in, group_size=group_size)
    swap_in = jax.jit(swap_in, donate_argnums=(1, 2)) if jit else swap_in
    for _ in range(3):
        args = random_indices(rng, length // group_size + 1, 4, width), lengths, host_slots
        options = {"requests": requests, "layer": 1 if spec.L or host_spec.L else None}
        cache, hot, slots = swap_in(host, cache, hot, *args, **options)
        expected = model.swap_in(
            host_twin, twin, expected_hot, *args, group_size=group_size, **options
        )
        assert_same_results((cache, hot, slots), expected)
        expected_hot = expected[1]
    assert_same(host, host_twin)
