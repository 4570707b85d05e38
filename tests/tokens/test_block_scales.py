"""Per-block formats: a block's scale only grows, and its other tokens are encoded again."""

import jax
import numpy as np
import pytest
import reference
from helpers import (
    MEMORIES,
    assert_bytes,
    check,
    distinct,
    random_twin,
    random_values,
    to_cache,
    wild,
)
from reference import F32, Spec, Twin

import jaxkv

PAIRS = Spec("int8/block", S=4, H=1, D=2, value_dim=0)


def stores(kv, cache, *batches):
    for slots, values in batches:
        cache = kv.store(cache, slots, *values)
    return cache


def batch(slots, *rows):
    return np.array(slots, np.int32), [np.array(rows, F32)]


def test_a_growing_scale(rng):
    twin = reference.zero_blocks(random_twin(rng, PAIRS, 2), [1])
    batches = batch([4], (127, 10)), batch([5, -1], (254, -6), (1e6, 1e6)), batch([6], (8, 3))
    cache = check(stores, [twin], *batches)
    assert np.asarray(cache.arrays[0])[1].ravel().tolist() == [64, 5, 127, -3, 4, 2, 0, 0]
    assert np.asarray(cache.scales[0])[1] == 2


def test_a_scale_grows_by_powers_of_two():
    cache = check(stores, [Twin(PAIRS, 1)], batch([0], (127, 10)), batch([1], (128, 3)))
    assert np.asarray(cache.arrays[0]).ravel().tolist() == [64, 5, 64, 2, 0, 0, 0, 0]
    assert np.asarray(cache.scales[0]) == 2


@pytest.mark.parametrize(("code", "tolerance"), [("e4m3", 0.07), ("e5m2", 0.13), ("int8", 0.07)])
def test_slowly_rising_tokens_leave_the_first_ones_alone(code, tolerance):
    cache = to_cache(Twin(Spec(f"{code}/block", S=64, H=1, D=1, value_dim=0), 1))
    tokens = (1.03 ** np.arange(64)).astype(F32)
    for slot, token in enumerate(tokens):
        cache = jax.jit(jaxkv.store)(cache, np.array([slot]), token.reshape(1, 1))
    loaded = jaxkv.load(cache, np.arange(64), dtype=F32)
    np.testing.assert_allclose(loaded.ravel(), tokens, rtol=tolerance)


@pytest.mark.parametrize("code", ["int8", "e5m2"])
def test_growth_by_more_than_a_float_holds(rng, code):
    twin = random_twin(rng, Spec(f"{code}/block", S=64, H=1, D=16, value_dim=0), 1)
    twin.scales[0][...] = 3 * 2.0**-149
    cache = check(stores, [twin], batch([0], [3e38] * 16))
    assert 2.0**100 < np.asarray(cache.scales[0]).item() < np.inf


def test_writing_the_first_slot_again_keeps_the_other_tokens():
    spec = PAIRS.but(D=1)
    filled = batch([0, 1, 2, 3], [1], [100], [50], [25])
    before = check(stores, [Twin(spec, 1)], filled)
    after = check(stores, [Twin(spec, 1)], filled, batch([0], [1]))
    assert_bytes(after, before)


@pytest.mark.parametrize("slots", [[31, 32, -1], [-1, 0, 1], [16, 18], [16, 32, 48]], ids=str)
def test_slots_that_cross_or_skip_within_blocks(rng, slots):
    spec = Spec("e4m3/block", S=16)
    values = random_values(rng, spec, (len(slots),))
    check(stores, [random_twin(rng, spec, 4)], (np.array(slots), values))


@pytest.mark.parametrize("format", ["int8/block", "e4m3/block", "e5m2/block/pow2"])
def test_old_scales_of_every_kind(rng, format):
    old = [0, -0.0, -1, np.inf, -np.inf, np.nan, 2**-149, 2**-126, 1e-3, 1, 3e38]
    spec = Spec(format, D=64)
    twin = random_twin(rng, spec, len(old))
    for scales in twin.scales:
        scales[0, :, 0, 1, 0] = old
    slots = np.arange(len(old)) * spec.S + 2
    check(stores, [twin], (slots, random_values(rng, spec, slots.shape)))


@pytest.mark.parametrize("layout", ["NHD", "X_PACKED_ASM"])
def test_many_calls_with_slots_in_any_order(rng, layout):
    spec = Spec("int8/block", layout, S=16, H=2, D=32)
    slots = [distinct(rng, 48, 11) for _ in range(6)]
    check(stores, [Twin(spec, 3)], *((s, random_values(rng, spec, s.shape)) for s in slots))


@pytest.mark.parametrize("rows", [1, 33, 251, 252, 900])
@pytest.mark.parametrize(("block_size", "width"), [(1, 16), (17, 128), (256, 128), (1000, 24)])
def test_blocks_of_any_size_with_and_without_an_index(rng, block_size, width, rows):
    """`wild` adds five slots, and 256 is the most that a store searches itself."""
    spec = Spec("e4m3/block", S=block_size, H=3, D=width)
    twin = random_twin(rng, spec, 3000 // block_size)
    scattered, run = wild(rng, twin.num_slots, rows), 700 + np.arange(rows + 5, dtype=np.int32)
    check(stores, [twin], *((s, random_values(rng, spec, s.shape)) for s in (scattered, run)))


def test_a_cleared_block_gets_its_precision_back():
    def program(kv, cache, large, small):
        return stores(kv, kv.zero_blocks(stores(kv, cache, large), [0]), small)

    cache = check(program, [Twin(PAIRS, 1)], batch([0], (1e6, 1)), batch([1], (127, 3)))
    assert np.asarray(cache.arrays[0]).ravel().tolist() == [0, 0, 127, 3, 0, 0, 0, 0]


@pytest.mark.parametrize("format", ["int8/block", "e4m3/token"])
def test_scales_travel_with_their_blocks(rng, format):
    def program(kv, cache, host, values):
        cache = kv.copy_blocks(kv.store(cache, np.arange(8), *values), [0, 1], [3, 2])
        host = kv.transfer_blocks(cache, host, [3, 2], [1, 4])
        return kv.transfer_blocks(host, cache, [1, 4], [4, 5]), host

    spec = Spec(format)
    magnitudes = np.repeat([1, 1000], 4)[:, None, None]
    values = list((rng.uniform(-1, 1, (2, 8, 3, 16)) * magnitudes).astype(F32))
    cache, _ = check(program, [Twin(spec, 6), Twin(spec, 5)], values, memories=MEMORIES)
    for array in map(np.asarray, cache.arrays + cache.scales):
        assert_bytes(array[4:], array[:2])
