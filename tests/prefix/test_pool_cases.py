"""`BlockPool` case by case: what is hit, what gives way, late moves, and bad input."""

import array

import jax.numpy as jnp
import numpy as np
import pytest
from server_model import Server

from jaxkv.prefix import BlockPool

NO_MOVES = ([], []), ([], [])
PROMPT = [1, 2, 3, 4, 5]


def start(pool, name, tokens, salt=None):
    """Admits a request, commits all its tokens, and returns its table."""
    pool.admit(name, tokens, salt=salt)
    assert pool.reserve(name, len(tokens))
    pool.commit(name, tokens)
    return pool.table(name)


def finish(pool, tokens, salt=None):
    table = start(pool, "finished", tokens, salt)
    pool.release("finished")
    return table


def serve(server, tokens):
    name = server.admit(tokens, None)
    assert server.reserve(name, len(tokens))
    server.step({name: len(tokens) - server.running[name].length})
    return server.release(name).table


def test_a_hit_needs_the_salt_and_the_whole_prefix_and_leaves_a_token():
    pool = BlockPool(8, 2)
    table = start(pool, "first", PROMPT, "x")
    assert pool.admit("no salt", PROMPT) == 0
    assert pool.admit("other start", [9, 9, 3, 4, 5], salt="x") == 0
    assert pool.admit("same", PROMPT, salt="x") == 4
    assert pool.admit("whole blocks", [1, 2, 3, 4], salt="x") == 2
    assert pool.admit("empty", [], salt="x") == 0
    assert (pool.table("same"), pool.table("whole blocks")) == (table[:2], table[:1])


@pytest.mark.parametrize(
    ("a", "b"), [(-1, -2), (0, 2**61 - 1), (1, 2**32 + 1), (-1, 2**64 - 1), (-(2**63), 2**63)]
)
def test_tokens_and_salts_with_equal_hashes_or_low_bits_do_not_share(a, b):
    pool = BlockPool(8, 1)
    finish(pool, [b, 7], salt=b)
    assert pool.match([b, 7], salt=b) == 1
    assert pool.match([a, 7], salt=b) == pool.match([b, 7], salt=a) == 0


def test_a_failed_request_leaves_no_hit():
    pool = BlockPool(4, 2)
    start(pool, "a", PROMPT)
    pool.release("a", keep=False)
    assert (pool.match(PROMPT), pool.num_free) == (0, 4)


def test_a_failed_request_leaves_what_it_only_read():
    pool = BlockPool(4, 2)
    finish(pool, PROMPT[:2])
    start(pool, "a", PROMPT)
    pool.release("a", keep=False)
    assert pool.match(PROMPT) == 2


def test_a_failure_takes_what_was_computed_from_it_even_beside_an_equal_block():
    pool = BlockPool(8, 2)
    for name in "ab":
        pool.admit(name, [1, 2])
    for name in "ab":
        pool.reserve(name, 2)
        pool.commit(name, [1, 2])
    assert start(pool, "reader", PROMPT)[:1] == pool.table("a")
    pool.release("a", keep=False)
    pool.release("reader")
    finish(pool, [1, 2])
    assert pool.match(PROMPT) == 2


def test_a_request_that_outlives_the_failure_of_its_prefix_leaves_nothing_in_memory():
    pool = BlockPool(8, 2)
    for salt in range(20):
        start(pool, "writer", [1, 2], salt)
        assert pool.admit("reader", PROMPT, salt=salt) == 2
        pool.release("writer", keep=False)
        assert pool.reserve("reader", 5)
        pool.commit("reader", PROMPT)
        pool.release("reader")
    assert not any(pool._index._tables)


@pytest.mark.parametrize(("failed", "other"), ["ab", "ba"])
def test_an_equal_block_outlives_a_failure(failed, other):
    pool = BlockPool(8, 2)
    for name in "ab":
        pool.admit(name, PROMPT)
    for name in "ab":
        pool.reserve(name, 5)
        pool.commit(name, PROMPT)
    table = pool.table(other)
    pool.release(other)
    pool.release(failed, keep=False)
    assert pool.admit("later", PROMPT) == 4 and pool.table("later") == table[:2]


def test_equal_blocks_are_cached_once():
    pool = BlockPool(3, 2)
    for tokens in ([7, 8], [1, 2], [1, 2], [1, 2], [3, 4]):
        finish(pool, tokens)
    assert [pool.match([a, a + 1, 0]) for a in (7, 1, 3)] == [2, 2, 2]


def test_clear_forgets_both_tiers_and_running_requests():
    pool = BlockPool(3, 2, num_host_blocks=4)
    finish(pool, [7, 8, 9])
    pool.admit("running", PROMPT)
    pool.reserve("running", 5)
    assert pool.match([7, 8, 9]) == 2
    pool.clear()
    pool.commit("running", PROMPT)
    assert pool.match(PROMPT) == 0
    pool.release("running")
    assert (pool.match(PROMPT), pool.match([7, 8, 9]), pool.num_free) == (0, 0, 3)
    finish(pool, PROMPT)
    assert pool.match(PROMPT) == 4 and pool.take_moves() == NO_MOVES


def test_unused_blocks_go_first_then_the_oldest_from_its_end():
    pool = BlockPool(6, 2, num_host_blocks=2)
    old, new = finish(pool, [1, 2, 3, 4]), finish(pool, [5, 6, 7, 8, 9])
    pool.match(PROMPT)  # This does not count as a use.
    pool.admit("a", [])
    assert pool.reserve("a", 4) and pool.take_moves() == NO_MOVES
    assert pool.reserve("a", 8) and pool.table("a")[2:] == old[::-1]
    (src, dst), _ = pool.take_moves()
    assert src == old[::-1] and pool.match(PROMPT) == 4
    assert pool.reserve("a", 10)
    assert pool.take_moves() == (([new[1]], [dst[0]]), ([], []))
    assert (pool.match(PROMPT), pool.match([5, 6, 7, 8, 9])) == (2, 4)


def test_a_hit_makes_a_block_the_newest():
    pool = BlockPool(3, 2)
    for tokens in ([1, 2], [3, 4], [1, 2, 0], [5, 6], [7, 8]):
        finish(pool, tokens)
    assert (pool.match([1, 2, 0]), pool.match([3, 4, 0])) == (2, 0)


def test_a_refused_reserve_evicts_nothing():
    pool = BlockPool(3, 2, num_host_blocks=2)
    finish(pool, PROMPT)
    pool.admit("a", [9])
    assert not pool.reserve("a", 7) and not pool.reserve("a", 2**70)
    assert (pool.table("a"), pool.match(PROMPT), pool.take_moves()) == ([], 4, NO_MOVES)


def test_a_run_ends_where_the_device_has_no_room():
    pool = BlockPool(3, 2, num_host_blocks=4)
    finish(pool, PROMPT)
    finish(pool, [7] * 6)
    start(pool, "running", [8] * 4)
    assert (pool.match(PROMPT), pool.admit("a", PROMPT), pool.num_free) == (4, 2, 0)


def test_a_block_is_evicted_and_hit_again_before_the_moves_are_taken():
    server = Server(2, 2, 2)
    serve(server, [1, 2, 3])
    server.reserve(evicting := server.admit([], None), 4)
    server.release(evicting)
    assert server.running[server.admit([1, 2, 3], None)].length == 2
    server.step({})
    assert server.seen["offloads"] == server.seen["restores"] == 1


@pytest.mark.parametrize("cleared", [False, True])
def test_a_host_block_that_awaits_a_restore_does_not_give_way(cleared):
    server = Server(2, 2, 1)
    for tokens in ([1, 2], [3, 4], [5, 6]):
        serve(server, tokens)
    name = server.admit([1, 2, 0], None)
    if cleared:
        server.clear()
    assert server.running[name].length == 2 and server.reserve(name, 3)
    server.step({name: 1})
    assert server.seen["offloads"] == server.seen["restores"] == 1


def test_no_restore_goes_to_a_block_that_was_given_away():
    pool = BlockPool(1, 2, num_host_blocks=1)
    finish(pool, [1, 2])
    finish(pool, [9])
    pool.take_moves()
    assert pool.admit("a", [1, 2, 3]) == 2
    pool.release("a")
    start(pool, "b", [9])
    assert pool.take_moves() == NO_MOVES and pool.match([1, 2, 3]) == 2


def test_commit_reads_only_new_tokens():
    pool = BlockPool(4, 2)
    start(pool, "a", PROMPT[:3])
    pool.reserve("a", 5)
    pool.commit("a", PROMPT[:1])
    pool.commit("a", [None, None, None, 4, 5])
    assert pool.match(PROMPT) == 4


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        bytes,
        lambda x: range(1, 6),
        lambda x: array.array("H", x),
        lambda x: list(np.array(x, np.uint8)),
        lambda x: [*x[:4], jnp.int32(5)],
        lambda x: np.repeat(x, 2)[::2],
        jnp.array,
        *(lambda x, t=t: np.array(x, t) for t in ("i1", "u2", ">i4", "i8", "u8", object)),
    ],
)
def test_every_form_of_tokens_is_the_same(form):
    pool = BlockPool(np.int64(8), np.uint8(2))
    finish(pool, PROMPT, "list")
    assert pool.admit(("any", 1), form(PROMPT), salt="list") == 4
    assert pool.reserve(("any", 1), np.uint8(5)) and pool.reserve(("any", 1), jnp.int32(5))
    finish(pool, form(PROMPT))
    assert pool.match(PROMPT) == 4


def test_the_pool_shares_no_list_with_its_caller():
    pool, tokens = BlockPool(4, 2), list(PROMPT)
    start(pool, "a", tokens).clear()
    tokens[0] = 9
    assert (pool.match(PROMPT), len(pool.table("a"))) == (4, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pool: pool.admit("a", PROMPT), ValueError, "'a' is already running"),
        (lambda pool: pool.admit("b", [1, 2, 3.0]), TypeError, "tokens must be integers"),
        (lambda pool: pool.admit("b", np.ones(3)), TypeError, "integers, got float64"),
        (lambda pool: pool.admit("b", "text"), TypeError, "list of integers.*got str"),
        (lambda pool: pool.admit("b", np.array([PROMPT])), TypeError, r"got shape \(1, 5\)"),
        (lambda pool: pool.admit("b", [PROMPT]), TypeError, "tokens must be integers"),
        (lambda pool: pool.admit("b", [1, 2, 2**64]), ValueError, "fit in 64 bits"),
        (lambda pool: pool.admit("b", PROMPT, salt=[]), TypeError, "salt must be hashable"),
        (lambda pool: pool.admit([], PROMPT), TypeError, "unhashable"),
        (lambda pool: pool.reserve("a", -1), ValueError, "must not be negative"),
        (lambda pool: pool.reserve("a", 7.0), TypeError, "length must be an integer"),
        (lambda pool: pool.commit("a", [0] * 7), ValueError, "7 tokens, but its table covers 6"),
        (lambda pool: pool.commit("a", [1, 2, 3, 9, None]), TypeError, "must be integers"),
        (lambda pool: pool.reserve("b", 1), KeyError, "'b' is not running"),
        (lambda pool: pool.commit("b", []), KeyError, "'b' is not running"),
        (lambda pool: pool.release("b"), KeyError, "'b' is not running"),
        (lambda pool: pool.table("b"), KeyError, "'b' is not running"),
        (lambda pool: BlockPool(0, 2), ValueError, "num_blocks must be from 1"),
        (lambda pool: BlockPool(2, 2.0), TypeError, "block_size must be a static integer"),
        (lambda pool: BlockPool(2, 2, num_host_blocks=-1), ValueError, "num_host_blocks"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, error, message):
    pool = BlockPool(4, 2)
    start(pool, "a", PROMPT[:3])
    pool.reserve("a", 5)
    with pytest.raises(error, match=message):
        call(pool)
    pool.commit("a", PROMPT)
    assert (pool.num_free, pool.admit("b", PROMPT)) == (1, 4)
    pool.release("a")
    pool.release("b")
    assert pool.num_free == 4
