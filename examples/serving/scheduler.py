"""What each step does: continuous batching, prefix sharing and preemption. No JAX here."""

import math
from collections import deque
from dataclasses import dataclass, field

from serving.blocks import BlockAllocator


@dataclass(frozen=True)
class Limits:
    """The sizes that fix every shape, so that nothing compiles twice."""

    num_blocks: int  # of the device pool
    table_width: int  # blocks of the longest sequence
    block_size: int = 16
    batch_size: int = 4  # sequences in a step
    chunk_size: int = 32  # tokens of a prompt in a step

    @property
    def step_sizes(self) -> tuple[int, int]:
        """Tokens in a step of decodes alone, and in one with a chunk too."""
        return self.batch_size, self.batch_size - 1 + self.chunk_size

    @property
    def num_host_blocks(self) -> int:
        """Always enough, because nothing new starts while a sequence is parked."""
        return self.batch_size * self.table_width

    def blocks_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    max_length: int
    num_cached: int = 0
    blocks: list[int] = field(default_factory=list)  # host blocks while it is parked

    @property
    def completion(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass
class Plan:
    """One step. Its fields take effect in this order; pairs are (source, destination) blocks."""

    offload: list[tuple[int, int]] = field(default_factory=list)
    copy: list[tuple[int, int]] = field(default_factory=list)
    zero: list[int] = field(default_factory=list)
    rows: list[tuple[Sequence, range]] = field(default_factory=list)  # positions to compute
    restore: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class Stats:
    """Tokens generated, then counts of blocks."""

    generated: int = 0
    shared: int = 0
    copied: int = 0
    offloaded: int = 0
    restored: int = 0


class Scheduler:
    def __init__(self, limits: Limits, stop_tokens: tuple[int, ...]) -> None:
        self.limits, self.stop_tokens = limits, stop_tokens
        self.device = BlockAllocator(limits.num_blocks)
        self.host = BlockAllocator(limits.num_host_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.parked: list[Sequence] = []  # oldest last
        self.stats = Stats()

    @property
    def num_unfinished(self) -> int:
        return len(self.waiting) + len(self.running) + len(self.parked)

    def add(self, prompt: list[int], max_tokens: int) -> Sequence:
        if not prompt or max_tokens < 1:
            raise ValueError("a request needs a prompt, and at least one token to generate")
        needed = self.limits.blocks_for(len(prompt) + max_tokens)
        if needed > (most := min(self.limits.num_blocks, self.limits.table_width)):
            raise ValueError(
                f"{len(prompt)} prompt tokens and {max_tokens} new ones need {needed} blocks, "
                f"but a sequence can have {most}: use more blocks or fewer tokens"
            )
        self.waiting.append(Sequence(list(prompt), len(prompt), len(prompt) + max_tokens))
        return self.waiting[-1]

    def plan(self) -> Plan:
        """A token for each sequence, or a chunk for the one that is still reading its prompt."""
        if all(sequence.completion for sequence in self.running):
            self._admit()
        plan = Plan()
        for sequence in self.running:  # _park pops from the end, which the loop has not reached
            if self._extend(plan, sequence):
                continue
            # One sequence leaves per step. Others that find no block sit this step out.
            if not plan.offload and sequence is not self.running[-1]:
                self._park(plan)
                self._extend(plan, sequence)
        if self.parked and not plan.offload:
            self._resume(plan)
        return plan

    def finish(self, plan: Plan, next_tokens: list[int]) -> None:
        """Takes the model's choice for each row of the plan."""
        self.stats.copied += len(plan.copy)
        self.stats.offloaded += len(plan.offload)
        self.stats.restored += len(plan.restore)
        for (sequence, positions), token in zip(plan.rows, next_tokens, strict=True):
            sequence.num_cached = positions.stop
            if sequence.num_cached < len(sequence.tokens):
                continue  # more of the prompt is to come
            sequence.tokens.append(token)
            self.stats.generated += 1
            if token in self.stop_tokens or len(sequence.tokens) == sequence.max_length:
                self.running.remove(sequence)
                self.device.release(sequence.blocks)

    def _admit(self) -> None:
        """Starts the next prompt on the longest prefix that a running sequence has cached."""
        if not self.waiting or self.parked or len(self.running) == self.limits.batch_size:
            return
        sequence = self.waiting[0]
        matches = [(_reusable_tokens(sequence, other), other.blocks) for other in self.running]
        length, blocks = max(matches, default=(0, []))
        if not self._has_room(sequence, reused=length // self.limits.block_size):
            return
        sequence.num_cached = length
        sequence.blocks = self.device.share(blocks[: self.limits.blocks_for(length)])
        self.stats.shared += len(sequence.blocks)
        self.running.append(self.waiting.popleft())

    def _has_room(self, sequence: Sequence, reused: int = 0) -> bool:
        """Whether it fits and leaves a block for each running sequence to grow into."""
        needed = self.limits.blocks_for(len(sequence.tokens)) - reused
        return needed + len(self.running) <= self.device.num_free

    def _extend(self, plan: Plan, sequence: Sequence) -> bool:
        """Plans its next tokens, up to a chunk, if there are blocks to write them to."""
        start, blocks = sequence.num_cached, sequence.blocks
        positions = range(start, min(start + self.limits.chunk_size, len(sequence.tokens)))
        num_new = self.limits.blocks_for(positions.stop) - len(blocks)
        must_copy = start % self.limits.block_size > 0 and self.device.is_shared(blocks[-1])
        if num_new + must_copy > self.device.num_free:
            return False
        if must_copy:  # copy-on-write
            shared = blocks.pop()
            blocks += self.device.take(1)
            self.device.release([shared])
            plan.copy.append((shared, blocks[-1]))
        new = self.device.take(num_new)
        blocks += new
        plan.zero += new
        plan.rows.append((sequence, positions))
        return True

    def _park(self, plan: Plan) -> None:
        """Moves the youngest sequence to the host. This very step may reuse its blocks."""
        self.parked.append(self.running.pop())
        plan.offload = _move(self.parked[-1], self.device, self.host)

    def _resume(self, plan: Plan) -> None:
        """Brings the oldest parked sequence back during this step, to run from the next."""
        if self._has_room(self.parked[-1]):
            self.running.append(self.parked.pop())
            plan.restore = _move(self.running[-1], self.host, self.device)


def _move(
    sequence: Sequence, source: BlockAllocator, target: BlockAllocator
) -> list[tuple[int, int]]:
    old, sequence.blocks = sequence.blocks, target.take(len(sequence.blocks))
    source.release(old)
    return list(zip(old, sequence.blocks, strict=True))


def _reusable_tokens(new: Sequence, other: Sequence) -> int:
    """Their common prefix, short of the last prompt token, whose logits must be computed."""
    limit = min(len(new.tokens) - 1, other.num_cached)
    return next((i for i in range(limit) if new.tokens[i] != other.tokens[i]), limit)
