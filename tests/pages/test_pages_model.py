"""Drawn sequences of calls against the reference allocator, with every token in real caches."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_bytes, random_twin, random_values, to_cache
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from pages_helpers import INT32_MAX, INT32_MIN, assert_matches, ints
from reference import Spec, Twin, load_raw
from reference.pages import Allocator

import jaxkv
from jaxkv import pages

P, S, B, LENGTH = 5, 3, 4, 12
SPECS = [Spec("bf16", S=S, H=1), Spec("int8/block", S=S, H=2)]
SLOTS = np.arange(P * S, dtype=np.int32).reshape(P, S)

WILD = [INT32_MIN, -1, INT32_MAX - 1, INT32_MAX]


def per_row(usual):
    """Mostly of the usual values."""
    return st.tuples(*[st.sampled_from([*usual] * (32 // len(usual)) + WILD)] * B)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def append(state, caches, counts, values):
    """Extends the rows, and stores `values` `[B, LENGTH, ...]` at the positions that are new."""
    old, positions = state.lengths[:, None], jnp.arange(LENGTH)[None]
    state, caches, granted = pages.extend(state, caches, counts)
    new = (positions >= old) & (positions < state.lengths[:, None])
    slots = jaxkv.slots_for(state.tables, jnp.where(new, positions, -1), S)
    caches = [jaxkv.store(cache, slots, *x) for cache, x in zip(caches, values)]
    return state, caches, granted, [jaxkv.load_raw(cache, SLOTS) for cache in caches]


class Machine(RuleBasedStateMachine):
    def __init__(self, events):
        super().__init__()
        self.rng, self.pool = np.random.default_rng(0), None
        self.state, self.model = pages.create(P, S, B, LENGTH), Allocator(P, S, B, LENGTH, SPECS)
        self.model.events = events
        # Random bytes and scales, so that a block that is not cleared shows.
        self.caches = [to_cache(random_twin(self.rng, spec, P)) for spec in SPECS]

    @rule(counts=per_row([0, 1, 1, 1, 2, 4, 7]))
    def extend(self, counts):
        values = [random_values(self.rng, spec, (B, LENGTH)) for spec in SPECS]
        self.state, self.caches, granted, pool = append(
            self.state, self.caches, ints(*counts), values
        )
        self.pool, old = jax.device_get(pool), list(self.model.lengths)
        assert granted.tolist() == self.model.extend(counts)
        for b in range(B):
            for member, both in enumerate(values):
                positions = range(old[b], self.model.lengths[b])
                self.model.store(member, b, positions, *(x[b] for x in both))

    @rule(src=per_row(range(B + 1)), dst=st.permutations([*range(B + 1), INT32_MIN, INT32_MAX]))
    def fork(self, src, dst):
        self.call("fork", src, dst[:B])

    @rule(row=st.integers(0, B - 1), counts=per_row([0, 1, 1, 1, 3]))
    def fork_to_all_and_extend(self, row, counts):
        self.call("fork", [row] * B, range(B))
        self.extend(counts)

    @rule(lengths=per_row([-1, -1, 0, *range(LENGTH + 2)]))
    def truncate(self, lengths):
        self.call("truncate", lengths)

    @rule(positions=per_row(range(LENGTH + 2)))
    def drop_before(self, positions):
        self.call("drop_before", positions)

    @rule(back=per_row([0, 1, 2, 3]), counts=per_row([1, 1, 2]))
    def slide_roll_back_and_extend(self, back, counts):
        self.drop_before(self.model.lengths)
        self.truncate([min(n - x, INT32_MAX) for n, x in zip(self.model.lengths, back)])
        self.extend(counts)

    def call(self, name, *arguments):
        self.state = getattr(pages, name)(self.state, *(ints(*x) for x in arguments))
        getattr(self.model, name)(*arguments)

    @invariant()
    def rows_hold_their_blocks_and_bytes(self):
        for block, id in assert_matches(self.state, self.model).items():
            filled = max(
                min(length - row.index(block) * S, S)
                for row, length in zip(self.model.rows, self.model.lengths)
                if block in row
            )
            for twin, raw in zip(block.twins, self.pool):
                actual = jax.tree.map(lambda x, at=(id, slice(filled)): x[at], raw)
                assert_bytes(actual, load_raw(twin, np.arange(filled)))

    def teardown(self):
        self.call("truncate", [0] * B)
        assert int(self.state.num_free) == P


def test_no_block_is_lost_or_written_while_shared():
    events = collections.Counter()
    chosen = settings(max_examples=max(settings().max_examples, 60), stateful_step_count=30)
    run_state_machine_as_test(lambda: Machine(events), settings=chosen)
    refusals = {f"refused: {why}" for why in ("too long", "dropped", "no block")}
    assert set(events) == {"idle", "grown", "copied", "grown after a shortage", *refusals}


def test_many_rows_and_blocks(rng):
    """Past one group of a prefix sum, both of rows and of blocks, and past two clearing sizes."""
    num_blocks, rows, spec = 9001, 300, Spec("int8/block", S=2, H=1)
    state, model = pages.create(num_blocks, 2, rows, 128), Allocator(num_blocks, 2, rows, 128)
    extend = jax.jit(pages.extend, donate_argnums=(0, 1))
    dirty = Twin(spec, num_blocks)
    for array in dirty.moving:
        array[...] = 1
    for _ in range(6):
        counts, was_free = rng.integers(-5, 60, rows, np.int32), np.asarray(state.holders) == 0
        state, cache, granted = extend(state, to_cache(dirty), counts)
        before = {block for row in model.rows for block in row}
        tails = [len(row) - 1 for row in model.rows]
        assert granted.tolist() == model.extend(counts.tolist())
        ids = assert_matches(state, model)

        # New blocks are cleared, but for the copies, and no other block is.
        copies = {row[at] for row, at in zip(model.rows, tails) if at >= 0}
        cleared = sorted(ids[block] for block in ids.keys() - before - copies)
        assert was_free[cleared].all()
        for array in map(np.asarray, (*cache.arrays, *cache.scales)):
            assert np.flatnonzero(~array.reshape(num_blocks, -1).any(1)).tolist() == cleared

        src, dst = rng.integers(rows, size=60), rng.permutation(rows)[:60]
        lengths = rng.integers(-200, 100, rows)
        state = pages.truncate(pages.fork(state, src, dst), lengths)
        model.fork(src.tolist(), dst.tolist())
        model.truncate(lengths.tolist())
    assert model.events["refused: no block"] and model.events["copied"]
