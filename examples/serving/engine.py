"""Carries out the scheduler's plans with one jitted step: prompts, decodes, offload and restore."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxkv
from serving.llama import Llama
from serving.saved_prompts import SavedPrompts
from serving.scheduler import Limits, Plan, Scheduler, Sequence


class Batch(NamedTuple):
    """A plan as int32 arrays of fixed shapes. Blocks are padded with -1, which jaxkv skips."""

    tokens: Any  # [N]: each row's new tokens, end to end
    starts: Any  # [B + 1]: where each row's begin
    lengths: Any  # [B]
    tables: Any  # [B, M]
    zero: Any  # blocks that get their first token in this step
    offload: Any  # sources, then destinations
    restore: Any

    @classmethod
    def of(cls, plan: Plan, limits: Limits, num_tokens: int) -> "Batch":
        rows, most = limits.batch_size, limits.max_new_blocks
        tokens, starts, lengths = (np.zeros(n, np.int32) for n in (num_tokens, rows + 1, rows))
        tables, zero = np.full((rows, limits.table_width), -1, np.int32), []
        for row, (sequence, positions, table) in enumerate(plan.rows):
            start, end = starts[row], starts[row] + len(positions)
            tokens[start:end] = sequence.tokens[positions.start : positions.stop]
            starts[row + 1 :] = end
            lengths[row] = positions.stop
            tables[row, : len(table)] = table
            zero += table[limits.blocks_for(positions.start) : limits.blocks_for(positions.stop)]
        moves = (np.stack([_padded(x, most) for x in xs]) for xs in (plan.offload, plan.restore))
        return cls(tokens, starts, lengths, tables, _padded(zero, most), *moves)


def _padded(blocks: list[int], width: int) -> np.ndarray:
    return np.array(blocks + [-1] * (width - len(blocks)), np.int32)


def advance(cache: jaxkv.Cache, model: Llama, batch: Batch) -> tuple[jaxkv.Cache, jax.Array]:
    """Runs the model on a batch and picks each row's next token greedily."""
    if getattr(cache.spec.format, "per", None) == "block":
        # Such a scale only grows, so a recycled block must forget its last owner's.
        cache = jaxkv.zero_blocks(cache, batch.zero)
    cache, hidden = model.forward_ragged(
        cache, batch.tokens, batch.tables, batch.lengths, batch.starts
    )
    return cache, model.logits(hidden[batch.starts[1:] - 1]).argmax(axis=-1)


# By default, XLA copies each layer's weights out of their stack before it multiplies by them.
NO_WEIGHT_COPIES = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


@functools.partial(jax.jit, donate_argnums=(0, 1), compiler_options=NO_WEIGHT_COPIES)
def step(
    cache: jaxkv.Cache, host: jaxkv.Cache | None, model: Llama, batch: Batch
) -> tuple[jaxkv.Cache, jaxkv.Cache | None, jax.Array]:
    """Blocks cross the host link while the model runs."""
    if host is None:
        cache, tokens = advance(cache, model, batch)
        return cache, None, tokens
    moves: Any = {"offload": tuple(batch.offload), "restore": tuple(batch.restore)}
    return jaxkv.with_transfers(advance, cache, host, model, batch, **moves)


class Engine:
    """Call `add` for each request, then `step` until the scheduler has none unfinished.

    With a `folder`, prompts' blocks are saved there, and loaded in place of a prefill.
    """

    def __init__(
        self,
        model: Llama,
        limits: Limits,
        format: Any = None,
        scales: Any = None,
        folder: Path | None = None,
        reuse: bool = True,
    ) -> None:
        self.model, self.limits = model, limits
        self.scheduler = Scheduler(limits, model.config.stop_tokens, reuse)
        spec = model.cache_spec(limits.block_size, format)
        cache = jaxkv.allocate(spec, limits.num_blocks, scales=scales)
        # A step with the host pool commits its results to a device. Were the first cache not
        # committed as well, the step would compile again.
        self.cache = jax.device_put(cache, jax.local_devices()[0])
        self.host = None
        if count := limits.num_host_blocks:
            self.host = jaxkv.allocate_like(self.cache, count, memory="pinned_host")
        self.saved = SavedPrompts(folder, model, spec, scales) if folder else None

    def add(self, prompt: list[int], max_tokens: int) -> Sequence:
        return self.scheduler.add(prompt, max_tokens, self.saved.match(prompt) if self.saved else 0)

    def warm_up(self) -> None:
        """Compiles the step for each of its sizes, by running it on nothing but padding."""
        for num_tokens in (self.limits.batch_size, *self.limits.mixed_sizes):
            self._run(Plan(), num_tokens)

    def step(self) -> Plan:
        plan = self.scheduler.plan()
        tokens = self._run(plan, self.limits.step_size([len(row.positions) for row in plan.rows]))
        if self.saved:
            self.cache = self.saved.load(self.cache, plan.loads)
            self.saved.save(self.cache, plan.rows)
        self.scheduler.finish(plan, tokens)
        return plan

    def _run(self, plan: Plan, num_tokens: int) -> list[int]:
        batch = Batch.of(plan, self.limits, num_tokens)
        self.cache, self.host, tokens = step(self.cache, self.host, self.model, batch)
        return list(tokens.tolist()[: len(plan.rows)])
