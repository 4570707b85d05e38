"""`BlockPool` under drawn sequences of calls, in a model that tracks every token on both tiers."""

import collections
import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from server_model import Server

SALTS = [None, None, None, "a", 0]
STEMS = [[0] * 9, [0, 0, 0, 1, 1, 1, 0, 0, 0], [1] * 9, [2, 0, 0, 0, 0, 0, 0, 0, 0]]
"""Prompts are cut from these, so they often share a prefix, or blocks after unlike prefixes."""

prompts = st.builds(lambda stem, n: stem[:n], st.sampled_from(STEMS), st.integers(0, 9))
picks = st.integers(0, 5)
if_running = precondition(lambda self: self.server.running)


class Pool(RuleBasedStateMachine):
    server = None

    @initialize(blocks=st.integers(1, 8), size=st.integers(1, 3), host_blocks=st.integers(0, 6))
    def start(self, blocks, size, host_blocks):
        self.server = Server(blocks, size, host_blocks)

    def pick(self, at):
        return list(self.server.running)[at % len(self.server.running)]

    @rule(prompt=prompts, salt=st.sampled_from(SALTS))
    def admit(self, prompt, salt):
        self.server.admit(prompt, salt)

    @rule(prompt=prompts, salt=st.sampled_from(SALTS), finish=st.booleans())
    def prefill(self, prompt, salt, finish):
        name = self.server.admit(prompt, salt)
        self.server.reserve(name, len(prompt))
        self.server.step({name: len(prompt)})
        if finish:
            self.server.release(name)

    @if_running
    @rule(at=picks, more=st.integers(0, 8))
    def reserve(self, at, more):
        self.server.reserve(self.pick(at), self.server.running[self.pick(at)].length + more)

    @rule(counts=st.lists(st.integers(0, 6), max_size=4), overlapped=st.booleans())
    def step(self, counts, overlapped):
        self.server.step(dict(zip(self.server.running, counts)), overlapped)

    @if_running
    @rule(at=picks, keep=st.booleans())
    def release(self, at, keep):
        self.server.release(self.pick(at), keep)

    @if_running
    @rule(at=picks)
    def preempt_and_admit_again(self, at):
        request = self.server.release(self.pick(at))
        self.server.admit(request.tokens, request.salt)

    @precondition(lambda self: self.server.weights < 2)
    @rule()
    def clear(self):
        self.server.clear()

    @invariant()
    def tables_and_counts_agree(self):
        self.server.check_tables()

    def teardown(self):
        if self.server:
            self.server.check_nothing_is_lost()


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=100, stateful_step_count=60)


def walk(seed, server, moves_every, faults):
    """400 calls of a busy server, which reach states that Hypothesis's short runs seldom do."""
    draw = random.Random(seed)
    for _ in range(400):
        names, chance = list(server.running), draw.random()
        if chance < 1 / moves_every:
            server.step({name: draw.randrange(9) for name in names}, draw.random() < 0.5)
        elif faults and chance > 0.995:
            server.clear()
        elif len(names) <= draw.randrange(4):
            server.admit(draw.choice(STEMS)[: draw.randrange(10)], draw.choice(SALTS))
        elif draw.random() < 0.55:
            name = draw.choice(names)
            server.reserve(name, server.running[name].length + draw.randrange(8))
        else:
            server.release(draw.choice(names), keep=not faults or draw.random() < 0.8)
        yield


@pytest.mark.parametrize("moves_every", [2, 4, 12])
def test_long_walks_in_small_pools(moves_every):
    seen = collections.Counter()
    for seed in range(77):
        server = Server(3 + seed % 7, 1 + seed % 3, seed % 11)
        for _ in walk(seed, server, moves_every, faults=True):
            server.check_tables()
        seen += server.seen
        server.check_nothing_is_lost()
    assert all(seen[x] > 20 for x in ("hits", "cut_runs", "refusals", "offloads", "restores"))


@pytest.mark.parametrize("seed", range(12))
def test_while_the_host_has_room_every_committed_block_is_found(seed):
    size = 1 + seed % 3
    server, committed = Server(4 + seed, size, 500), set()
    for _ in walk(seed, server, 3, faults=False):
        for request in server.running.values():
            ends = range(size, request.length + 1, size)
            committed |= {(request.salt, *request.tokens[:end]) for end in ends}
        for stem in STEMS:
            ends = [end for end in range(len(stem)) if (None, *stem[:end]) in committed]
            assert server.pool.match(stem) == max(ends, default=0)
    assert server.seen["restores"]
