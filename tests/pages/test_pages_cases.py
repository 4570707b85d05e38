"""Cases worked by hand. They share one shape, 3 rows of 12 tokens over 4 blocks of 4."""

import jax
import numpy as np
import pytest
from pages_helpers import INT32_MAX, INT32_MIN, ints

import jaxkv
from jaxkv import pages

SPEC = jaxkv.CacheSpec(block_size=4, num_heads=1, head_dim=1, value_dim=0, format=np.int32)
POSITIONS = np.tile(np.arange(12, dtype=np.int32), (3, 1))


@jax.jit
def append(state, cache, counts, base):
    old = state.lengths[:, None]
    state, cache, granted = pages.extend(state, cache, counts)
    new = (old <= POSITIONS) & (state.lengths[:, None] > POSITIONS)
    slots = jaxkv.slots_for(state.tables, jax.numpy.where(new, POSITIONS, -1), 4)
    return state, jaxkv.store(cache, slots, (base[:, None] + POSITIONS)[..., None]), granted


class Rows:
    """Row b writes `100 * (b + 1) + position` at each position that it gains."""

    def __init__(self):
        self.state, self.cache = pages.create(4, 4, 3, 12), jaxkv.allocate(SPEC, 4)

    def extend(self, *counts):
        arguments = self.state, self.cache, ints(*counts), ints(100, 200, 300)
        self.state, self.cache, granted = append(*arguments)
        return granted.tolist()

    def do(self, call, *arguments):
        self.state = call(self.state, *arguments)

    def tokens(self, row):
        pool, table = np.asarray(self.cache.arrays[0]), np.asarray(self.state.tables)[row]
        return pool[table].ravel()[: self.state.lengths.tolist()[row]].tolist()

    @property
    def free(self):
        return int(self.state.num_free)


@pytest.fixture
def rows():
    return Rows()


def test_a_new_state_is_empty():
    state = pages.create(5, 4, 2, 9)
    assert state.tables.tolist() == [[-1] * 3] * 2
    assert (state.lengths.tolist(), state.holders.tolist()) == ([0, 0], [0] * 5)
    assert (state.block_size, int(state.num_free)) == (4, 5)
    assert [x.dtype for x in jax.tree.leaves(state)] == [np.int32] * 3


def test_a_row_is_refused_whole_and_emptying_twice_frees_once(rows):
    assert rows.extend(9, 5, 0) == [True, False, True]
    assert (rows.state.lengths.tolist(), rows.free) == ([9, 0, 0], 1)
    assert rows.state.tables.tolist()[1] == [-1] * 3
    for _ in range(2):
        rows.do(pages.truncate, [0, -1, -1])
        assert rows.free == 4
    assert rows.extend(0, 5, 0) == [True] * 3
    assert rows.free == 2


def test_two_holders_of_a_tail_that_both_grow_make_one_copy(rows):
    rows.extend(6, 0, 0)
    rows.do(pages.fork, [0, -1], [1, -1])
    assert rows.extend(1, 1, 0) == [True] * 3
    assert sorted(rows.state.holders.tolist()) == [0, 1, 1, 2]
    assert rows.state.holders.tolist()[rows.state.tables.tolist()[0][0]] == 2
    assert rows.tokens(0) == [*range(100, 106), 106]
    assert rows.tokens(1) == [*range(100, 106), 206]
    rows.do(pages.truncate, [0, 0, 0])
    assert rows.state.holders.tolist() == [0] * 4


def test_a_fork_reads_all_sources_first(rows):
    rows.extend(5, 2, 0)
    rows.do(pages.fork, [0, 1], [1, 0])
    assert (rows.tokens(0), rows.tokens(1)) == ([200, 201], [*range(100, 105)])
    assert rows.free == 1


def test_a_repeated_destination_gets_one_whole_source(rows):
    rows.extend(5, 2, 3)
    rows.do(pages.fork, [1, 0], [2, 2])
    assert rows.tokens(2) in (rows.tokens(0), rows.tokens(1))
    tables = np.asarray(rows.state.tables)
    assert rows.state.holders.tolist() == np.bincount(tables[tables >= 0], minlength=4).tolist()


def test_after_a_shortage_only_rows_that_need_no_block_grow(rows):
    rows.extend(0, 0, 9)
    assert rows.extend(5, 1, 3) == [False, False, True]
    assert (rows.state.lengths.tolist(), rows.free) == ([0, 0, 12], 1)


def test_a_row_that_is_too_long_is_no_shortage(rows):
    assert rows.extend(13, INT32_MAX, 12) == [False, False, True]
    assert rows.extend(INT32_MIN, 1, INT32_MAX) == [True, True, False]


def test_a_tail_stays_shared_if_its_other_holder_is_refused(rows):
    rows.extend(2, 0, 12)
    rows.do(pages.fork, [0, -1], [1, -1])
    assert rows.extend(1, 1, 0) == [False, False, True]


def test_the_last_holder_keeps_a_tail_after_a_shortage_between_them(rows):
    rows.extend(2, 5, 0)
    rows.do(pages.fork, [0, -1], [2, -1])
    assert rows.extend(1, 4, 1) == [True, False, True]
    assert (rows.tokens(0), rows.tokens(2)) == ([100, 101, 102], [100, 101, 302])


def test_a_block_that_is_full_in_another_row_is_copied(rows):
    rows.extend(4, 0, 0)
    rows.do(pages.fork, [0, -1], [1, -1])
    rows.do(pages.truncate, [-1, 2, -1])
    assert rows.extend(1, 1, 0) == [True] * 3
    assert (rows.tokens(0), rows.tokens(1)) == ([*range(100, 105)], [100, 101, 202])


def test_a_window_frees_only_full_blocks_before_it(rows):
    rows.extend(10, 0, 0)
    for position, held in [(3, 3), (7, 2), (8, 1), (INT32_MAX, 1)]:
        rows.do(pages.drop_before, [position, INT32_MIN, 5])
        assert [x >= 0 for x in rows.state.tables.tolist()[0]] == [False] * (3 - held) + [
            True
        ] * held
        assert (rows.state.lengths.tolist(), rows.free) == ([10, 0, 0], 4 - held)
    assert rows.extend(1, 0, 0) == [True] * 3


def test_a_row_cannot_grow_into_a_dropped_block(rows):
    rows.extend(10, 0, 0)
    rows.do(pages.drop_before, [8, 0, 0])
    rows.do(pages.truncate, [6, -1, -1])
    assert rows.extend(1, 1, 0) == [False, True, True]
    rows.do(pages.truncate, [4, -1, -1])  # The dropped block is now past its end.
    assert rows.extend(1, 0, 0) == [True] * 3


def test_lengths_up_to_the_limit_of_int32():
    """Blocks in `pages` need not have the size of those in the cache."""
    size = INT32_MAX // 4
    state, cache = pages.create(4, size, 3, 4 * size), jaxkv.allocate(SPEC, 4)
    extend = jax.jit(pages.extend)
    state, cache, granted = extend(state, cache, ints(INT32_MAX, 4 * size - 1, 4 * size))
    assert granted.tolist() == [False, True, False]
    assert extend(state, cache, ints(0, 5, 0))[2].tolist() == [True, False, True]
    state, cache, _ = extend(state, cache, ints(0, 1, 0))
    assert (state.lengths.tolist(), int(state.num_free)) == ([0, 4 * size, 0], 0)
