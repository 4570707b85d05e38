"""What each step does: continuous batching and preemption over a `BlockPool`. No arrays here."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxkv.prefix import BlockPool


@dataclass(frozen=True)
class Limits:
    """The sizes that fix every shape, so that nothing compiles twice."""

    num_blocks: int  # of the device pool
    table_width: int  # blocks of the longest sequence
    block_size: int = 16
    batch_size: int = 4  # sequences in a step
    mixed_sizes: tuple[int, ...] = (36,)  # tokens in a step that has chunks of prompts
    num_host_blocks: int = 0
    max_prompts: int = 2  # sequences that have a chunk in one step

    def __post_init__(self) -> None:
        if self.max_prompts < 1:
            raise ValueError(f"max_prompts must be at least 1, got {self.max_prompts}")
        if min(self.mixed_sizes, default=0) <= self.batch_size:
            raise ValueError(
                f"mixed_sizes must all exceed batch_size {self.batch_size}, got {self.mixed_sizes}"
            )

    def step_size(self, counts: list[int]) -> int:
        """What rows with these numbers of new tokens are padded to."""
        if max(counts, default=0) <= 1:
            return self.batch_size
        return min(size for size in self.mixed_sizes if size >= sum(counts))

    @property
    def max_new_blocks(self) -> int:
        """In a step, some sequences start and the others grow by a block. This bounds the moves."""
        return self.max_prompts * (self.table_width - 1) + self.batch_size

    def blocks_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    max_length: int
    num_saved: int  # leading tokens whose blocks are in files
    num_cached: int = 0

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.num_cached

    @property
    def completion(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Row(NamedTuple):
    sequence: Sequence
    positions: range  # whose KV the step writes
    table: list[int]


@dataclass
class Plan:
    """One step. Its fields take effect in this order; moves are (sources, destinations)."""

    offload: tuple[list[int], list[int]] = ([], [])
    rows: list[Row] = field(default_factory=list)  # computed by the model
    restore: tuple[list[int], list[int]] = ([], [])
    loads: list[Row] = field(default_factory=list)  # read from files


@dataclass
class Stats:
    """Tokens generated and tokens of prompts computed, then counts of blocks."""

    generated: int = 0
    prefilled: int = 0
    reused: int = 0
    offloaded: int = 0
    restored: int = 0
    loaded: int = 0


class Scheduler:
    """Without `reuse`, nothing is committed to the pool, so every prompt is computed in full."""

    def __init__(self, limits: Limits, stop_tokens: tuple[int, ...], reuse: bool = True) -> None:
        self.limits, self.stop_tokens, self.reuse = limits, stop_tokens, reuse
        self.pool = BlockPool(
            limits.num_blocks, limits.block_size, num_host_blocks=limits.num_host_blocks
        )
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.stats = Stats()

    @property
    def num_unfinished(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, prompt: list[int], max_tokens: int, num_saved: int = 0) -> Sequence:
        if not prompt or max_tokens < 1:
            raise ValueError("a request needs a prompt, and at least one token to generate")
        needed = self.limits.blocks_for(len(prompt) + max_tokens)
        if needed > (most := min(self.limits.num_blocks, self.limits.table_width)):
            raise ValueError(
                f"{len(prompt)} prompt tokens and {max_tokens} new ones need {needed} blocks, "
                f"but a sequence can have {most}: use more blocks or fewer tokens"
            )
        sequence = Sequence(list(prompt), len(prompt), len(prompt) + max_tokens, num_saved)
        self.waiting.append(sequence)
        return sequence

    def plan(self) -> Plan:
        """A token for each sequence. Those that are still reading prompts fill the step."""
        for _ in range(self.limits.max_prompts - sum(s.num_unread > 1 for s in self.running)):
            if not (self._has_room() and self.waiting and self._admit(self.waiting[0])):
                break
        while not all(self.pool.reserve(s, len(s.tokens)) for s in self.running):
            # The youngest gives way. Its full blocks stay cached, on the device or on the host.
            self.waiting.appendleft(self.running.pop())
            self.pool.release(self.waiting[0])
        offload, restore = self.pool.take_moves()
        plan, restoring = Plan(offload=offload, restore=restore), set(restore[1])
        spare = max(self.limits.mixed_sizes) - len(self.running)
        for sequence in self.running:
            start, table = sequence.num_cached, self.pool.table(sequence)
            if start < sequence.num_saved:
                plan.loads.append(Row(sequence, range(start, sequence.num_saved), table))
            elif not restoring or restoring.isdisjoint(table):  # A restore lands after the step.
                count = min(1 + spare, sequence.num_unread)
                plan.rows.append(Row(sequence, range(start, start + count), table))
                spare -= count - 1
        return plan

    def finish(self, plan: Plan, next_tokens: list[int]) -> None:
        """Takes the model's choice for each row of the plan."""
        self.stats.offloaded += len(plan.offload[0])
        self.stats.restored += len(plan.restore[0])
        self.stats.loaded += sum(self.limits.blocks_for(len(x.positions)) for x in plan.loads)
        for sequence, positions, _ in plan.rows + plan.loads:
            sequence.num_cached = positions.stop
            if self.reuse:
                self.pool.commit(sequence, sequence.tokens[: positions.stop])
        for (sequence, positions, _), token in zip(plan.rows, next_tokens, strict=True):
            if len(sequence.tokens) == sequence.prompt_length:
                self.stats.prefilled += len(positions)
            if sequence.num_cached < len(sequence.tokens):
                continue  # more of the prompt is to come
            sequence.tokens.append(token)
            self.stats.generated += 1
            if token in self.stop_tokens or len(sequence.tokens) == sequence.max_length:
                self.running.remove(sequence)
                self.pool.release(sequence)

    def _has_room(self) -> bool:
        if any(sequence.num_cached < sequence.num_saved for sequence in self.running):
            return False  # The next prompt may share the blocks that are about to be loaded.
        unread = sum(sequence.num_unread for sequence in self.running)
        return len(self.running) < self.limits.batch_size and unread < max(self.limits.mixed_sizes)

    def _admit(self, sequence: Sequence) -> bool:
        """Starts it, if it fits and leaves a block for each running sequence to grow into."""
        sequence.num_cached = self.pool.admit(sequence, sequence.tokens)
        hits = self.limits.blocks_for(sequence.num_cached)
        needed = self.limits.blocks_for(len(sequence.tokens)) - hits
        if needed + len(self.running) > self.pool.num_free:
            self.pool.release(sequence)
            return False
        self.stats.reused += hits
        self.running.append(self.waiting.popleft())
        return self.pool.reserve(sequence, len(sequence.tokens))
