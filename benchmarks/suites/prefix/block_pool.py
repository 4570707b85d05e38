"""`BlockPool`'s bookkeeping in a small and a large pool. It needs no GPU.

Both tiers are full of cached blocks, so each block that is handed out evicts one to the host and
pushes another out of it. Times are medians of wall-clock times, with the garbage collector on.
JAXKV_BENCHMARK_BLOCKS sets the large pool's size, from 10,000 up; filling it takes most of a run.
"""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.results import Result, Row, within
from jaxkv.prefix import BlockPool

SMALL = 10_000
LARGE = int(os.environ.get("JAXKV_BENCHMARK_BLOCKS", 1_000_000))
BLOCK, PROMPT, REQUESTS = 16, 2048, 256
BUDGET, SMALL_POOL = "1 ms", f"{SMALL:,} blocks"


class Server:
    """A pool with as many host blocks as device blocks, all cached."""

    def __init__(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks, BLOCK, num_host_blocks=num_blocks)
        self.num_blocks = num_blocks
        self._stem = np.random.default_rng(0).integers(128_000, size=PROMPT).tolist()
        self._firsts = itertools.count()
        self.turn_over()
        self.turn_over()

    def new_prompt(self, length: int = PROMPT) -> list[int]:
        """Its first token is new, so it shares no block."""
        return [next(self._firsts), *self._stem[1:length]]

    def start(self, name: Any, tokens: list[int]) -> int:
        cached = self.pool.admit(name, tokens)
        if not self.pool.reserve(name, len(tokens)):
            raise RuntimeError("the benchmark's requests do not fit the pool")
        self.pool.take_moves()
        self.pool.commit(name, tokens)
        return cached

    def serve(self, tokens: list[int]) -> int:
        cached = self.start("prompt", tokens)
        self.pool.release("prompt")
        return cached

    def turn_over(self) -> list[list[int]]:
        """Fills the device with new prompts."""
        prompts = [self.new_prompt() for _ in range(self.num_blocks * BLOCK // PROMPT + 1)]
        for prompt in prompts:
            self.serve(prompt)
        return prompts


def decode_steps(server: Server) -> tuple[list[float], bool]:
    """Requests grow from about 256 tokens to 512, and 16 of them start a block in each step."""
    pool, times = server.pool, []
    running = {name: server.new_prompt(256 + name % BLOCK) for name in range(REQUESTS)}
    for name, tokens in running.items():
        server.start(name, tokens)
    for step in range(256):
        for tokens in running.values():
            tokens.append(step)
        start = time.perf_counter()
        granted = [pool.reserve(name, len(tokens)) for name, tokens in running.items()]
        tables = [pool.table(name) for name in running]
        offload, _ = pool.take_moves()
        for name, tokens in running.items():
            pool.commit(name, tokens)
        times.append(time.perf_counter() - start)
    correct = all(granted) and len(offload[0]) == REQUESTS // BLOCK
    for table, (name, tokens) in zip(tables, running.items()):
        correct &= len(table) == -(-len(tokens) // BLOCK) and pool.match(tokens) >= 256 + 240
        pool.release(name)
    return times, correct


def prompts(server: Server, tier: str | None) -> tuple[list[float], bool]:
    """Admit, reserve, take_moves, commit and release, for prompts that are cached in that tier."""
    batch = [server.new_prompt() for _ in range(50)]
    for prompt in batch if tier else ():
        server.serve(prompt)
    if tier == "host":
        server.turn_over()
    times, hits = [], set()
    for prompt in reversed(batch):
        start = time.perf_counter()
        hits.add(server.serve(prompt))
        times.append(time.perf_counter() - start)
    return times, hits == {PROMPT - BLOCK if tier else 0}


WORK: dict[str, Callable[[Server], tuple[list[float], bool]]] = {
    f"Decode step of {REQUESTS} requests": decode_steps,
    f"Prompt of {PROMPT:,} tokens, no hit": functools.partial(prompts, tier=None),
    f"Prompt of {PROMPT:,} tokens, hit on the device": functools.partial(prompts, tier="device"),
    f"Prompt of {PROMPT:,} tokens, hit on the host": functools.partial(prompts, tier="host"),
}


def run() -> Iterator[Row]:
    server = functools.cache(Server)

    @functools.cache
    def timed(work: str, num_blocks: int) -> tuple[float, bool]:
        times, correct = WORK[work](server(num_blocks))
        return statistics.median(times), correct

    def measure(work: str, num_blocks: int) -> Result:
        rivals, targets = {}, []
        if WORK[work] is decode_steps:
            rivals[BUDGET] = 1e-3
            targets.append(within(BUDGET))
        if num_blocks != SMALL:
            rivals[SMALL_POOL] = timed(work, SMALL)[0]
        return Result(*timed(work, num_blocks), rivals=rivals, targets=targets)

    for work, num_blocks in itertools.product(WORK, (SMALL, LARGE)):
        yield Row(f"{work}, {num_blocks:,} blocks", functools.partial(measure, work, num_blocks))
