"""No index reaches outside a buffer, however large the pool or the batch, or narrow the row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MEMORIES, assert_bytes, check, distinct, random_twin, random_values
from reference import Spec
from specs import KINDS

import jaxkv

PAST_32_BITS = [3, 2**32, 2**32 + 1, -(2**32) + 2, 2**63 - 1]


def every_operation(kv, cache, other, indices, sources, values, layer=1):
    """Uses `indices` as slots and blocks, for reading and for writing."""
    loaded = kv.load(cache, indices, layer=layer), kv.load_raw(cache, indices, layer=layer)
    other = kv.transfer_blocks(cache, other, indices, sources, layer=layer)
    cache = kv.transfer_blocks(other, cache, sources, indices, layer=(0, layer))
    cache = kv.store(cache, indices, *values, layer=layer)
    cache = kv.copy_blocks(cache, indices, sources)
    return cache, kv.zero_blocks(other, indices), loaded


def check_indices(rng, spec, indices, layer=1, jit=True):
    twins = [random_twin(rng, spec, 8), random_twin(rng, spec, 9)]
    sources = np.arange(len(indices), dtype=np.int32)
    values = random_values(rng, spec, sources.shape)
    check(every_operation, twins, indices, sources, values, layer, jit=jit)


def test_only_the_valid_slot_changes(rng):
    def program(kv, cache, slots, values):
        cache = kv.store(cache, slots, *values)
        return cache, kv.load(cache, slots)

    slots = np.array([7, -1, -2, 8, 2**31 - 1, -(2**31)], np.int32)
    values = random_values(rng, Spec(), (6,))
    _, (key, _) = check(program, [random_twin(rng, Spec(), 2)], slots, values)
    assert_bytes(np.asarray(key)[0], values[0][0])
    assert not np.asarray(key)[1:].view(np.uint16).any()


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_indices_out_of_range_are_skipped(rng, spec):
    check_indices(rng, spec, np.array([7, -1, -2, 8, 32, 0, 2**31 - 1, -(2**31)], np.int32))


@pytest.mark.parametrize("layer", [-1, 3, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_a_traced_layer_out_of_range_is_skipped(rng, spec, layer):
    check_indices(rng, spec, np.array([5, 0, 6], np.int32), np.int32(layer))


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_no_indices_change_nothing(rng, spec):
    check_indices(rng, spec, np.zeros(0, np.int32))


@pytest.mark.parametrize(
    "indices",
    [
        [3, -1, 40, 0, 5],
        PAST_32_BITS,
        [],
        np.array(PAST_32_BITS, np.int64),
        np.array([3, 2**32, 2**64 - 1, 2**63, 5], np.uint64),
        np.array([3, 2**31, 2**32 - 1, 0, 5], np.uint32),
        np.array([3, 255, 128, 0, 5], np.uint8),
    ],
    ids=["list", "list past 32 bits", "empty list", "int64", "uint64", "uint32", "uint8"],
)
def test_lists_and_numpy_indices_never_wrap(rng, indices):
    check_indices(rng, Spec(L=2), indices, jit=False)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_traced_indices_of_any_integer_type(rng, dtype):
    limits = np.iinfo(dtype)
    indices = [3, limits.max, limits.min or limits.max // 2 + 1, min(2**32 + 1, limits.max - 1), 5]
    with jax.enable_x64(True):
        check_indices(rng, Spec(L=2), np.array(indices, dtype), np.array(1, dtype))


def test_a_64_bit_layer_never_wraps(rng):
    with jax.enable_x64(True):
        check_indices(rng, Spec(L=2), np.array([5, 0], np.int64), np.int64(2**32 + 1))


def test_narrow_indices_reach_a_pool_that_their_type_cannot_count(rng):
    twin = random_twin(rng, Spec(), 75)
    check(lambda kv, c, s: (c, kv.load(c, s)), [twin], np.array([255, 44, 200, 0], np.uint8))


@pytest.mark.parametrize("spec", KINDS, ids=str)
def test_repeated_destinations_spoil_only_themselves(rng, spec):
    def program(kv, cache, values):
        cache = kv.store(cache, np.array([4, 9, 4, 4]), *values, layer=0)
        cache = kv.copy_blocks(cache, np.array([2, 0, 3]), np.array([1, 4, 1]))
        return kv.zero_blocks(cache, np.array([1, 1]))

    check(program, [random_twin(rng, spec, 5)], random_values(rng, spec, (4,)))


@pytest.mark.parametrize("count", [65535, 65536, 65537])
@pytest.mark.parametrize("format", ["int16", "int8/token"])
def test_counts_around_the_limit_of_a_grid_axis(rng, format, count):
    def program(kv, cache, host, a, b, values):
        cache = kv.copy_blocks(kv.store(cache, a, *values), a, b)
        host = kv.transfer_blocks(cache, host, b, a)
        cache = kv.transfer_tokens(host, kv.zero_blocks(cache, a), b, a)
        return cache, host, kv.load(cache, b)

    spec = Spec(format, S=1, H=1, D=4)
    twins = [random_twin(rng, spec, 70000) for _ in MEMORIES]
    a, b = distinct(rng, 70000, count), distinct(rng, 70000, count)
    check(program, twins, a, b, random_values(rng, spec, (count,)), memories=MEMORIES)


@pytest.mark.parametrize("block_size", [1, 3, 129])
@pytest.mark.parametrize("widths", [range(1, 23), range(23, 45), [*range(45, 66), 92, 132, 1028]])
def test_rows_of_any_number_of_bytes(rng, widths, block_size):
    def program(kv, caches, a, b, blocks, values):
        caches = [kv.store(cache, a, *x) for cache, x in zip(caches, values, strict=True)]
        caches = kv.copy_blocks(kv.copy_tokens(caches, a, b), blocks[:2], blocks[2:])
        return caches, [kv.load(cache, b) for cache in caches]

    specs = [Spec("uint8", S=block_size, H=1, D=width, value_dim=0) for width in widths]
    twins = [random_twin(rng, spec, 9) for spec in specs]
    a, b = (distinct(rng, 9 * block_size, 4 * block_size) for _ in "ab")
    values = [random_values(rng, spec, a.shape) for spec in specs]
    check(program, [twins], a, b, distinct(rng, 9, 4), values)


@pytest.mark.large
@pytest.mark.parametrize("memory", MEMORIES)
def test_offsets_past_4_gib(rng, memory):
    spec = jaxkv.CacheSpec(block_size=16, num_heads=8, head_dim=128, value_dim=0, format=jnp.uint8)
    slots = np.array([2097152, 4194304], np.int32)
    rows = rng.integers(1, 256, (2, 8, 128), np.uint8)

    def program(cache, rows):
        cache = jaxkv.store(cache, slots, rows)
        cache = jaxkv.copy_tokens(cache, slots[::-1], slots + 1, disjoint=True)
        return cache, jaxkv.load(cache, slots)

    cache = jaxkv.allocate(spec, 262145, memory=memory)
    cache, loaded = jax.jit(program, donate_argnums=0)(cache, rows)
    pool = np.asarray(cache.arrays[0]).reshape(-1, 8, 128)
    assert_bytes((loaded, pool[slots], pool[slots + 1]), (rows, rows, rows[::-1]))
    assert np.count_nonzero(pool) == 2 * rows.size


def test_slots_for_stays_inside_its_row():
    slots = jaxkv.slots_for([[0, 1], [2, 3]], [[128, 127, -1], [0, 65, 128]], 64)
    assert_bytes(slots, np.array([[-1, 127, -1], [128, 193, -1]], np.int32))


@pytest.mark.parametrize("block_size", [1, 3, 16])
def test_slots_for(rng, block_size):
    tables = rng.integers(-2, 50, (5, 7), np.int32)
    positions = rng.integers(-3, 8 * block_size, (5, 40), np.int32)
    positions[0, :2] = 2**31 - 1, -(2**31)
    slots = jax.jit(jaxkv.slots_for, static_argnums=2)(tables, positions, block_size)
    assert_bytes(slots, reference.slots_for(tables, positions, block_size))


def test_slots_for_never_wraps():
    tables = np.array([[2**26, 2**32 + 1, 1]], np.int64)
    positions = np.array([[1, 64, 128, 2**32 + 128]], np.int64)
    assert_bytes(jaxkv.slots_for(tables, positions, 64), np.array([[-1, -1, 64, -1]], np.int32))


def test_slots_for_an_empty_table():
    slots = jaxkv.slots_for(np.zeros((1, 0), np.int32), [[0, 1]], 4)
    assert_bytes(slots, np.array([[-1, -1]], np.int32))
