"""`vmap` over an axis of size 0 gives empty results, for every call."""

import jax
import numpy as np
import pytest
from helpers import library_format, make
from jax.experimental import checkify
from reference import BF16, F32, Spec

import jaxkv
from jaxkv import sparse

IDS = np.arange(2, dtype=np.int32)
ROWS = np.ones((2, 2, 16), BF16)


def hot(ids):
    return sparse.hot_buffer(ids[:, None] * 4 + np.arange(4, dtype=np.int32)[None])


def selection(ids):
    return ids[:, None], ids + 5, np.zeros((2, 8), np.int32)


def overlap(cache, host, ids, layer):
    moves = {"offload": (ids, ids), "restore": (ids, ids), "layer": layer}
    return jaxkv.with_transfers(lambda c: (jaxkv.zero_blocks(c, ids), ids), cache, host, **moves)


def select(ids):
    keys = jaxkv.allocate(jaxkv.CacheSpec.latent(block_size=4, format=BF16, width=16), 2)
    return sparse.select(ROWS[:, None], ROWS[:, None, :, 0], keys, ids[:, None], ids[:, None], 2)


# Each takes two caches, two indices and a layer.
READS = {
    "slots_for": lambda a, b, ids, n: jaxkv.slots_for(ids[None], ids[None], 4),
    "load": lambda a, b, ids, n: jaxkv.load(a, ids, layer=n),
    "load_raw": lambda a, b, ids, n: jaxkv.load_raw(a, ids, layer=n),
    "attend": lambda a, b, ids, n: jaxkv.attend(ROWS[:, None], a, ids[:, None], ids, layer=n),
    "flat attend": lambda a, b, ids, n: jaxkv.attend(
        ROWS, a, ids[None], ids[:1], query_starts=ids, layer=n
    ),
    "sparse.attend": lambda a, b, ids, n: sparse.attend(ROWS, a, ids[:, None], layer=n),
    "ragged_tokens": lambda a, b, ids, n: jaxkv.ragged_tokens(ids[None], ids[:1], ids, 4, 2),
    "top_k": lambda a, b, ids, n: sparse.top_k(ids.astype(F32), 2),
    "select": lambda a, b, ids, n: select(ids),
    "reset": lambda a, b, ids, n: sparse.reset(hot(ids), ids, ids),
    "newest_slots": lambda a, b, ids, n: sparse.newest_slots(hot(ids), ids, requests=ids),
    "resolve": lambda a, b, ids, n: sparse.resolve(hot(ids), *selection(ids), requests=ids),
}
WRITES = {
    "store": lambda a, b, ids, n: jaxkv.store(a, ids, ROWS, ROWS, layer=n),
    "store_raw": lambda a, b, ids, n: jaxkv.store_raw(
        a, ids, *jaxkv.load_raw(b, ids, layer=n), layer=n
    ),
    "rotate_and_store": lambda a, b, ids, n: jaxkv.rotate_and_store(
        a, ids, (ROWS,) * 3, ROWS[:, 0, :8], ROWS[:, 0, :8], layer=n
    ),
    "per-block store": lambda a, b, ids, n: jaxkv.convert(a, format=library_format("int8/block")),
    "convert": lambda a, b, ids, n: jaxkv.convert(a, format=F32),
    "new layout": lambda a, b, ids, n: jaxkv.convert(a, layout=jaxkv.layouts.HND),
    "zero_blocks": lambda a, b, ids, n: jaxkv.zero_blocks([a, b], ids),
    "copy_blocks": lambda a, b, ids, n: jaxkv.copy_blocks(a, ids, ids + 2, disjoint=True),
    "copy_tokens": lambda a, b, ids, n: jaxkv.copy_tokens([a, b], ids, ids + 1),
    "transfer_blocks": lambda a, b, ids, n: jaxkv.transfer_blocks(a, b, ids, ids),
    "transfer_tokens": lambda a, b, ids, n: jaxkv.transfer_tokens(a, b, ids, ids, layer=n),
    "scatter_heads": lambda a, b, ids, n: jaxkv.scatter_heads(a, [b], ids, ids),
    "gather_heads": lambda a, b, ids, n: jaxkv.gather_heads([a], b, ids, ids),
    "with_transfers": overlap,
    "swap_in": lambda a, b, ids, n: sparse.swap_in(a, b, hot(ids), *selection(ids), layer=n),
}
CASES = [(name, 0) for name in READS | WRITES] + [(name, None) for name in READS]


def assert_empty(rng, call, cache_axis, sizes, transform):
    """Under a `vmap` for each of `sizes`, results have the types of one call's, with those axes."""
    caches = [make(rng, Spec("e4m3/head", L=2, H=2), 6)[0] for _ in range(2)]
    rest = IDS, np.int32(1)
    expected = jax.eval_shape(call, *caches, *rest)

    def repeated(tree):
        return jax.tree.map(lambda x: np.zeros((*sizes, *x.shape), x.dtype), tree)

    def types(tree):
        return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]

    for _ in sizes:
        call = jax.vmap(call, (cache_axis, cache_axis, 0, 0))
    result = transform(call)(*(caches if cache_axis is None else repeated(caches)), *repeated(rest))
    assert types(jax.block_until_ready(result)) == types(repeated(expected))


@pytest.mark.parametrize(("name", "cache_axis"), CASES)
@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_every_call(rng, name, cache_axis, transform):
    assert_empty(rng, (READS | WRITES)[name], cache_axis, (0,), transform)


@pytest.mark.parametrize("name", READS)
def test_checkify_reports_nothing(rng, name):
    def checked(function):
        def call(*arguments):
            error, result = checkify.checkify(function)(*arguments)
            assert error.get() is None
            return result

        return call

    assert_empty(rng, READS[name], None, (0,), checked)


@pytest.mark.parametrize(("name", "cache_axis"), [("load", None), ("attend", None), ("store", 0)])
@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (0, 0)], ids=str)
def test_beside_another_vmap(rng, name, cache_axis, sizes):
    assert_empty(rng, (READS | WRITES)[name], cache_axis, sizes, jax.jit)
