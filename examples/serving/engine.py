"""Carries out the scheduler's plans with one jitted step, in which prompts and decodes mix."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxkv
from serving.llama import Llama
from serving.scheduler import Limits, Plan, Scheduler


class Batch(NamedTuple):
    """A plan as int32 arrays of fixed shapes, padded with -1, which jaxkv skips."""

    tokens: Any  # [N]: each row's new tokens, end to end
    starts: Any  # [B + 1]: where each row's begin
    lengths: Any  # [B]
    tables: Any  # [B, M]
    copy: Any  # [2, B]: sources, then destinations
    zero: Any  # blocks that are new in this step

    @classmethod
    def of(cls, plan: Plan, limits: Limits, num_tokens: int) -> "Batch":
        rows = limits.batch_size
        batch = cls(
            tokens=np.zeros(num_tokens, np.int32),
            starts=np.zeros(rows + 1, np.int32),
            lengths=np.zeros(rows, np.int32),
            tables=np.full((rows, limits.table_width), -1, np.int32),
            copy=_pairs(plan.copy, rows),
            zero=np.full(rows + limits.blocks_for(num_tokens), -1, np.int32),
        )
        batch.zero[: len(plan.zero)] = plan.zero
        for row, (sequence, positions) in enumerate(plan.rows):
            start, end = batch.starts[row], batch.starts[row] + len(positions)
            batch.tokens[start:end] = sequence.tokens[positions.start : positions.stop]
            batch.starts[row + 1 :] = end
            batch.lengths[row] = positions.stop
            batch.tables[row, : len(sequence.blocks)] = sequence.blocks
        return batch


def advance(cache: jaxkv.Cache, model: Llama, batch: Batch) -> tuple[jaxkv.Cache, jax.Array]:
    """Runs the model on a batch and picks each row's next token greedily."""
    cache = jaxkv.copy_blocks(cache, *batch.copy)
    # A per-block scale only grows, so a recycled block must forget its last owner's.
    cache = jaxkv.zero_blocks(cache, batch.zero)
    cache, hidden = model.forward_ragged(
        cache, batch.tokens, batch.tables, batch.lengths, batch.starts
    )
    return cache, model.logits(hidden[batch.starts[1:] - 1]).argmax(axis=-1)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(
    cache: jaxkv.Cache,
    host: jaxkv.Cache,
    model: Llama,
    batch: Batch,
    offload: jax.Array,
    restore: jax.Array,
) -> tuple[jaxkv.Cache, jaxkv.Cache, jax.Array]:
    """Blocks cross the host link while the model runs."""
    return jaxkv.with_transfers(
        advance, cache, host, model, batch, offload=tuple(offload), restore=tuple(restore)
    )


class Engine:
    """Add requests with `scheduler.add`, then call `step` until none is unfinished."""

    def __init__(
        self, model: Llama, limits: Limits, format: Any = None, scales: Any = None
    ) -> None:
        self.model, self.limits = model, limits
        self.scheduler = Scheduler(limits, model.config.stop_tokens)
        spec = model.cache_spec(limits.block_size, format)
        cache = jaxkv.allocate(spec, limits.num_blocks, scales=scales)
        # A step with the host pool commits its results to a device. Were the first cache not
        # committed as well, the step would compile again.
        self.cache = jax.device_put(cache, jax.local_devices()[0])
        self.host = jaxkv.allocate_like(self.cache, limits.num_host_blocks, memory="pinned_host")

    def warm_up(self) -> None:
        """Compiles the step for both its sizes, by running it on nothing but padding."""
        for num_tokens in self.limits.step_sizes:
            self._run(Plan(), num_tokens)

    def step(self) -> Plan:
        plan = self.scheduler.plan()
        needed = sum(len(positions) for _, positions in plan.rows)
        num_tokens = next(size for size in self.limits.step_sizes if size >= needed)
        self.scheduler.finish(plan, self._run(plan, num_tokens))
        return plan

    def _run(self, plan: Plan, num_tokens: int) -> list[int]:
        batch = Batch.of(plan, self.limits, num_tokens)
        moves = (_pairs(p, self.limits.table_width) for p in (plan.offload, plan.restore))
        self.cache, self.host, tokens = step(self.cache, self.host, self.model, batch, *moves)
        return list(tokens.tolist()[: len(plan.rows)])


def _pairs(pairs: list[tuple[int, int]], width: int) -> np.ndarray:
    """`[2, width]`: the sources, then the destinations."""
    return np.array(pairs + [(-1, -1)] * (width - len(pairs)), np.int32).T
