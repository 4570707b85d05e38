"""The hot buffer's worked cases, for the library and for the reference."""

import numpy as np
import pytest
from helpers import assert_same, make
from reference import Spec, transfer_tokens
from reference import sparse as model

from jaxkv import sparse

HELD, SLOTS, ORDER = [1, 4, 2, 5], [9, 7, 3, 5, 11], [0, 1, 2, 3]
HOST_SLOTS = 100 + np.arange(16)[None]

both = pytest.mark.parametrize("kv", [sparse, model], ids=["library", "reference"])


def state(kv, tokens=HELD, lru=ORDER, slots=SLOTS, rows=1):
    return kv.HotBuffer(*(np.array([x] * rows, np.int32) for x in (tokens, lru, slots)))


def lists(*arrays):
    return [np.asarray(array).tolist() for array in arrays]


@both
@pytest.mark.parametrize(
    ("held", "order", "length", "selected", "slots", "held_after", "order_after", "copies"),
    [
        (HELD, ORDER, 8, [4, 2, 7], [7, 3, 11], HELD, [0, 3, 1, 2], {}),
        (HELD, [0, 3, 1, 2], 8, [6], [9], [6, 4, 2, 5], [3, 1, 2, 0], {106: 9}),
        (HELD, ORDER, 8, [4, 6, 7], [7, 9, 11], [6, 4, 2, 5], [2, 3, 0, 1], {106: 9}),
        (ORDER, ORDER, 9, [4, 5, 6, 7], SLOTS[:4], [4, 5, 6, 7], ORDER,
         {104: 9, 105: 7, 106: 3, 107: 5}),
        (HELD, ORDER, 8, [6, 6], [9, 9], [6, 4, 2, 5], [1, 2, 3, 0], {106: 9}),
        (HELD, ORDER, 8, [4, -1, 8], [7, -1, -1], HELD, [0, 2, 3, 1], {}),
        (HELD, ORDER, 3, [2, 0, 1], [3, 9, 7], HELD, ORDER, {}),
        (HELD, ORDER, 2, [1, -1, 0, 0], [7, -1, -1, -1], HELD, ORDER, {}),
        (HELD, ORDER, 0, [0, 1], [-1, -1], HELD, ORDER, {}),
        (HELD, ORDER, 6, [5, 5], [11, 11], HELD, ORDER, {}),
        (HELD, ORDER, 20, [16, 15], [-1, 9], [15, 4, 2, 5], [1, 2, 3, 0], {115: 9}),
    ],
    ids=[
        "hits", "then a miss", "a hit and a miss", "all misses", "a repeated miss", "invalid",
        "short", "ignored columns", "empty", "a stale copy of the newest", "past the table",
    ],
)  # fmt: skip
def test_one_step(kv, held, order, length, selected, slots, held_after, order_after, copies):
    hot, *results = kv.resolve(state(kv, held, order), [selected], [length], HOST_SLOTS)
    padding = [-1] * (len(selected) - len(copies))
    assert lists(*hot) == [[held_after], [order_after], [SLOTS]]
    assert lists(*results) == [[slots], [[*copies, *padding]], [[*copies.values(), *padding]]]


@both
def test_groups(kv):
    hot = state(kv, [0, 1, 2, 3, -1, -1, -1, -1], range(8), range(9))
    hot, slots, *_ = kv.resolve(hot, [[0, 2]], [11], HOST_SLOTS, group_size=4)
    assert lists(slots[0], hot.tokens[0], hot.lru[0]) == [
        [0, 1, 2, 3, 4, 5, 8, -1],
        [0, 1, 2, 3, 8, 9, -1, -1],
        [6, 7, 4, 5, 0, 1, 2, 3],
    ]


@both
def test_the_order_of_4096_entries(kv):
    hot, selected = kv.hot_buffer(np.arange(4097)[None]), np.r_[1000:2000, 5000:6048]
    hot, *_ = kv.resolve(hot, selected[None], [7299], np.arange(7299)[None])
    np.testing.assert_array_equal(hot.lru[0], np.r_[2048:4096, 0:1000, 2000:2048, 1000:2000])


@both
def test_a_miss_without_a_host_slot_takes_no_entry(kv):
    host_slots = np.where(np.isin(np.arange(16), [3, 4]), -7, HOST_SLOTS)
    hot, slots, sources, _ = kv.resolve(state(kv), [[3, 6, 3, 4]], [8], host_slots)
    assert lists(slots, sources) == [[[-1, 9, -1, 7]], [[106, -1, -1, -1]]]
    assert lists(hot.tokens, hot.lru) == [[[6, 4, 2, 5]], [[2, 3, 0, 1]]]


@both
def test_a_long_a_short_and_a_padded_row(kv):
    selected, host_slots = [[4, 6, 7], [2, 0, 1], [4, 6, 7]], HOST_SLOTS.repeat(3, 0)
    hot, slots, *_ = kv.resolve(
        state(kv, rows=3), selected, [8, 3, 8], host_slots, requests=[2, 0, -1]
    )
    assert lists(slots) == [[[7, 9, 11], [3, 9, 7], [-1, -1, -1]]]
    assert lists(*hot[:2]) == [[HELD, HELD, [6, 4, 2, 5]], [ORDER, ORDER, [2, 3, 0, 1]]]


@both
def test_reset(kv):
    hot = state(kv, lru=[3, 1, 0, 2], rows=4)
    hot = kv.HotBuffer(np.stack([hot.tokens] * 2), np.stack([hot.lru] * 2), hot.slots)
    hot = kv.reset(hot, [2, -1, 0, 4], [5, 9, 4, 9])
    assert lists(hot.tokens) == [[[ORDER, HELD, [-1] * 4, HELD]] * 2]
    assert lists(hot.lru) == [[[ORDER, [3, 1, 0, 2]] * 2] * 2]


@both
def test_newest_slots(kv):
    hot = kv.hot_buffer([SLOTS, range(20, 25)])
    assert lists(kv.newest_slots(hot, [1, 4])) == [[9, 23]]
    lengths, requests = [5, 99, 0, -(2**31), 3, 3], [1, 0, 0, 0, -1, 2]
    assert lists(kv.newest_slots(hot, lengths, requests=requests)) == [[24, 11, -1, -1, -1, -1]]


def test_packed_misses_across_pages(rng):
    spec = Spec("DSV4_584", S=64)
    (host, host_twin), (cache, twin) = make(rng, spec, 2, "pinned_host"), make(rng, spec, 2)
    sources, targets = [10, 63, 64, 127], [0, 1, 63, 64]
    hot = sparse.reset(sparse.hot_buffer([[*targets, 70]]), [0], [5])
    result = sparse.swap_in(host, cache, hot, [[0, 1, 2, 3]], [5], [sources])
    assert lists(result.slots) == [[targets]]
    assert_same(result.cache, transfer_tokens(host_twin, twin, sources, targets))
