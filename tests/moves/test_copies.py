"""Copies within one cache, and `zero_blocks`."""

import jax
import numpy as np
import pytest
import reference
from helpers import (
    assert_bytes,
    assert_same,
    check,
    distinct,
    make,
    random_twin,
    row_of,
    stacked,
    to_cache,
    wild,
)
from jax.experimental import checkify
from reference import Spec
from specs import KINDS, REALISTIC, SMALL_POOLS

import jaxkv
from jaxkv._moves import within


def check_copies(rng, twins, memory="device"):
    """Copies whose sources repeat and are overwritten, disjoint copies, and zeroing."""
    members = twins if isinstance(twins, list) else [twins]
    with_tokens = all(twin.spec.per != "block" for twin in members)

    def indices(limit):
        dst, apart = wild(rng, limit, limit // 2 + 1), distinct(rng, limit, limit // 4 * 2)
        return (rng.integers(-1, limit + 1, dst.shape, np.int32), dst), apart.reshape(2, -1)

    def program(kv, cache, blocks, tokens, cleared):
        cache = kv.zero_blocks(cache, cleared)
        for copy, (overlapping, apart) in [(kv.copy_blocks, blocks), (kv.copy_tokens, tokens)]:
            if with_tokens or copy is kv.copy_blocks:
                cache = copy(copy(cache, *overlapping), *apart, disjoint=True)
        return cache

    num_blocks, num_slots = members[0].num_blocks, members[0].num_slots
    cleared = wild(rng, num_blocks, num_blocks // 8 + 1)
    check(program, [twins], indices(num_blocks), indices(num_slots), cleared, memories=[memory])


@pytest.mark.parametrize(("spec", "num_blocks"), SMALL_POOLS[::2], ids=str)
def test_every_layout_and_format(rng, spec, num_blocks):
    check_copies(rng, random_twin(rng, spec, num_blocks))


@pytest.mark.parametrize("spec", REALISTIC[1::2], ids=str)
def test_real_sizes(rng, spec):
    check_copies(rng, random_twin(rng, spec.but(L=2), 2048 // spec.S))


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_in_host_memory(rng, spec):
    check_copies(rng, random_twin(rng, spec, 9), "pinned_host")


@pytest.mark.parametrize(
    "specs",
    [
        [Spec()],
        [Spec("int8/token", "X_PACKED")] * 3,
        [Spec("e4m3/block", L=2), Spec("e4m3/block")],
        [Spec("DSV32_656"), Spec("INDEX_FP8", L=2), Spec("bf16", "HND"), Spec("DSV32_656")],
        [Spec("int8/token", H=1, D=4)] * 128,
    ],
    ids=["one", "alike", "stacked and not", "unlike", "128 layers"],
)
def test_lists_of_caches(rng, specs):
    check_copies(rng, [random_twin(rng, spec, 9) for spec in specs])


@pytest.mark.parametrize(
    ("src", "dst", "order"), [([0, 1], [1, 2], [0, 0, 1]), ([0, 1], [1, 0], [1, 0, 2])]
)
def test_every_source_is_read_before_any_write(rng, src, dst, order):
    twin = random_twin(rng, Spec(), 3)
    before = twin.arrays()
    cache = check(lambda kv, cache: kv.copy_blocks(cache, src, dst), [twin])
    assert_bytes(list(cache.arrays), [array[order] for array in before])


@pytest.mark.parametrize("marks", [within.MAX_MARKS, 5])
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
@pytest.mark.parametrize(
    "specs",
    [KINDS[:1], [Spec("int8/token")], [Spec("DSV32_656"), Spec("e4m3/block", L=3)]],
    ids=str,
)
def test_copies_that_stage_only_what_overlaps(rng, small_stages, monkeypatch, specs, memory, marks):
    monkeypatch.setattr(within, "MAX_MARKS", marks)
    check_copies(rng, [random_twin(rng, spec, 17) for spec in specs], memory)


OVERLAPS = {
    "none": ([0, 0, 1, -1], [2, 3, 4, 0]),
    "a chain": ([0, 1, 2, 3], [1, 2, 3, 4]),
    "a swap beside a copy": ([0, 1, 0, 5], [1, 0, 2, 3]),
    "a block onto itself, and others": ([0, 0, 1, 2], [0, 1, 2, 5]),
}


def test_each_row_of_a_vmap_has_its_own_overlap(rng, small_stages):
    caches, twins = zip(*(make(rng, KINDS[0], 5) for _ in OVERLAPS))
    src, dst = np.array([*OVERLAPS.values()], np.int32).swapaxes(0, 1)
    together = jax.jit(jax.vmap(jaxkv.copy_blocks))(stacked(caches), src, dst)
    for at, (cache, twin) in enumerate(zip(caches, twins)):
        expected = reference.copy_blocks(twin, src[at], dst[at])
        assert_same(row_of(together, at), expected)
        assert_same(jax.jit(lambda *x: jaxkv.copy_blocks(*x))(cache, src[at], dst[at]), expected)


def test_checkify_finds_no_stray_index_in_a_batch_of_searches(rng, small_stages):
    caches, twins = zip(*(make(rng, KINDS[0], 6) for _ in range(2)))
    src, dst = np.array([OVERLAPS["none"], OVERLAPS["a chain"]], np.int32).swapaxes(0, 1)
    checked = checkify.checkify(jax.vmap(jaxkv.copy_blocks), checkify.index_checks)
    error, result = jax.jit(checked)(stacked(caches), src, dst)
    assert error.get() is None
    assert_same(row_of(result, 1), reference.copy_blocks(twins[1], src[1], dst[1]))


def test_a_search_for_nans_sees_no_stale_bytes_in_padding():
    twin = reference.Twin(Spec(S=16, H=8, D=128), 4)
    cache, (src, dst) = to_cache(twin), ([x] + [-1] * 7 for x in (0, 1))
    jax.block_until_ready([jax.numpy.full(2**17, -1, np.int16) for _ in range(8)])
    with jax.debug_nans(True):
        assert_same(jaxkv.copy_blocks(cache, src, dst), twin)


def test_a_packed_token_moves_with_its_scale_row(rng):
    twin = random_twin(rng, Spec("INDEX_FP8", S=64), 2)
    (pages,) = twin.arrays()
    pages[1, 256:384], pages[1, 8200:8204] = pages[0, 128:256], pages[0, 8196:8200]
    cache = check(lambda kv, cache: kv.copy_tokens(cache, [1], [66]), [twin])
    assert_bytes(cache.arrays[0], pages)


@pytest.mark.large
@pytest.mark.parametrize(("layers", "num_blocks"), [(5, 400), (None, 1100)])
def test_a_rotation_of_more_than_64_mib(rng, layers, num_blocks):
    twin = random_twin(rng, Spec(S=16, H=8, D=128, L=layers), num_blocks)
    src = distinct(rng, num_blocks, num_blocks)
    check(lambda kv, *args: kv.copy_blocks(*args), [twin], src, np.roll(src, 1))
