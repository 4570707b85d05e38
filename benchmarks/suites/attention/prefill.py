"""Flat batches of prompts, chunks and decodes, over blocks in random order."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import flash_attention
from benchmarks.baselines.libraries import Timed
from benchmarks.harness.data import id_sets, normal, rotation, size, worst_error
from benchmarks.harness.results import FLASH_2, FLASH_3, LEVEL, Result, Row, Target, as_fast, within
from benchmarks.harness.timing import time_reads
from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, Workload
from benchmarks.suites.attention.decode import BFLOAT16, QUERY_HEADS, TOLERANCE, quantized
from jaxkv._attention import kernels

FP8_TOLERANCE = 0.15
"""For a rival that also rounds the query and the weights to FP8."""


class Step(NamedTuple):
    """One call. Sequence b has `lengths[b]` tokens, of which the last `tokens[b]` are queries."""

    tokens: tuple[int, ...]
    lengths: tuple[int, ...]
    padding: int = 0  # query rows after the last sequence's
    format: str = BFLOAT16
    widths: tuple[int, int] = (HEAD_DIM, HEAD_DIM)  # of K and V
    window: int | None = None
    batch_invariant: bool = False
    flat: bool = True  # or `[B, 1, Hq, D]`
    first_kernel: str = "decode"


Rivals = Mapping[str, Step | Callable[..., Timed]]
"""Each is jaxkv on another step, or one of FlashAttention's kernels on the same."""


class Call(NamedTuple):
    query: jax.Array
    cache: jaxkv.Cache
    tables: jax.Array
    lengths: jax.Array
    starts: jax.Array


def calls(step: Step) -> list[Call]:
    """Calls with a query and a pool each."""
    tokens, lengths = (
        size(np.array(x), tiny=np.minimum(x[:3], 2 * BLOCK)) for x in (step.tokens, step.lengths)
    )
    used = np.arange(0, lengths.max(), BLOCK) < lengths[:, None]
    blocks, starts = int(used.sum()), jnp.array(np.cumsum([0, *tokens]), jnp.int32)
    shape = (int(tokens.sum()) + step.padding, QUERY_HEADS, step.widths[0])
    spec = jaxkv.CacheSpec(
        block_size=BLOCK, num_heads=HEADS, head_dim=step.widths[0], value_dim=step.widths[1]
    )
    result = []
    for seed in range(rotation(blocks * spec.bytes_per_block + 4 * int(np.prod(shape)))):
        pools = [
            normal((blocks, BLOCK, HEADS, width), seed=3 * seed + 1 + side)
            for side, width in enumerate(step.widths)
        ]
        cache = jaxkv.wrap(spec, *pools)
        if step.format != BFLOAT16:
            cache = quantized(cache, Workload(step.format))
        tables = np.full(used.shape, -1, np.int32)
        [tables[used]] = id_sets(blocks, blocks, 1, seed=seed)
        query = normal(shape, seed=3 * seed)
        result.append(Call(query, cache, jnp.array(tables), jnp.array(lengths, jnp.int32), starts))
    return result


@functools.partial(jax.jit, static_argnums=2)
def _error(output: jax.Array, call: Call, window: int | None) -> jax.Array:
    """Of 16 tokens from the first to the last, against float32 attention."""
    rows, positions, _ = jaxkv.ragged_tokens(*call[2:], BLOCK, len(call.query))

    def attend(token: jax.Array) -> jax.Array:
        slots = (call.tables[rows[token], :, None] * BLOCK + jnp.arange(BLOCK)).ravel()
        key, value = (x[:, :, None] for x in jaxkv.load(call.cache, slots, dtype=jnp.float32))
        query = call.query[token].reshape(HEADS, -1, key.shape[-1])
        age = (positions[token] - jnp.arange(len(slots)))[:, None, None, None]
        logits = (query * key).sum(-1, keepdims=True) * key.shape[-1] ** -0.5
        visible = (age >= 0) & (age < (window or len(slots)))
        return (jax.nn.softmax(logits, axis=0, where=visible) * value).sum(0)

    sample = jnp.arange(16) * (call.starts[-1] - 1) // 15
    return worst_error(output[sample], jax.lax.map(attend, sample))


@functools.cache
def time_jaxkv(step: Step) -> tuple[float, bool]:
    def attend(query: jax.Array, cache: jaxkv.Cache, *batch: jax.Array) -> jax.Array:
        output = jaxkv.attend(
            query if step.flat else query[:, None],
            cache,
            *batch[:2],
            query_starts=batch[2] if step.flat else None,
            window=step.window,
            batch_invariant=step.batch_invariant,
        )
        return output if step.flat else output[:, 0]

    inputs = calls(step)
    with kernels.starting_at(step.first_kernel):
        seconds, outputs = time_reads(attend, inputs)
    return seconds, all(_error(*pair, step.window) < TOLERANCE for pair in zip(outputs, inputs))


def time_flash(step: Step, rival: Callable[..., Timed]) -> float | None:
    if not flash_attention.available():
        return None
    inputs = calls(step._replace(format=BFLOAT16, padding=0))
    arrays = jax.block_until_ready([(x.query, *x.cache.arrays, *x[2:]) for x in inputs])
    seconds, output = rival(arrays)
    if not _error(output, inputs[0], None) < (FP8_TOLERANCE if "FP8" in step.format else TOLERANCE):
        raise RuntimeError("FlashAttention's result is wrong")
    return seconds


def measure(step: Step, rivals: Rivals, *targets: Target) -> Result:
    times = {
        name: time_jaxkv(rival)[0] if isinstance(rival, Step) else time_flash(step, rival)
        for name, rival in rivals.items()
    }
    return Result(*time_jaxkv(step), rivals=times, targets=targets)


def _server_step() -> Step:
    """Three chunks and 90 decodes of uneven lengths, padded to 128 sequences and 2,048 tokens."""
    contexts = np.random.default_rng(0).lognormal(7.3, 0.9, 90).astype(int) + 1
    tokens, idle = (1100, 437, 95, *[1] * 90), [0] * 35
    lengths = (5196, 437, 1631, *contexts.tolist())
    return Step((*tokens, *idle), (*lengths, *idle), padding=2048 - sum(tokens))


def run() -> Iterator[Row]:
    def row(work: str, step: Step, rivals: Rivals, *targets: Target) -> Row:
        return Row(work, functools.partial(measure, step, rivals, *targets))

    flash, level = {FLASH_3: flash_attention.paged}, as_fast(FLASH_3, LEVEL)
    prompt, chunk = Step((8192,), (8192,)), Step((2048,), (16384,))
    yield row("One prompt of 8,192", prompt, flash, level)
    yield row("8 prompts of 1,024", Step((1024,) * 8, (1024,) * 8), flash, as_fast(FLASH_3, 1.1))
    yield row("A chunk of 2,048 on 14,336 cached", chunk, flash, level)
    step, short = chunk._replace(window=128), {"on 128 cached": Step((2048,), (2176,), window=128)}
    yield row("That chunk with a window of 128", step, short, within("on 128 cached", 1.1))

    mixed = Step((512, *[1] * 63), (4096,) * 64)
    yield row("A chunk of 512 and 63 decodes, all of 4,096", mixed, flash, as_fast(FLASH_3, 1.05))
    in_fp8 = {FLASH_3: functools.partial(flash_attention.paged, fp8=True)}
    step = mixed._replace(format="FP8 per token")
    yield row("That mix, FP8 per token", step, in_fp8, as_fast(FLASH_3, 1.3))
    yield row("3 chunks and 90 decodes, uneven and padded", _server_step(), flash)

    decodes = Step((1,) * 64, (4096,) * 64)
    square = decodes._replace(flat=False)
    yield row("64 decodes of 4,096, not flat", square, flash, level)
    yield row("64 decodes of 4,096", decodes, {"not flat": square}, within("not flat", 1.03))

    for format in ("FP8 static", "FP8 per token"):
        step, target = prompt._replace(format=format), as_fast(BFLOAT16, 0.85)
        yield row(f"One prompt of 8,192, {format}", step, {BFLOAT16: prompt}, target)
    yield row("One prompt of 8,192, NVFP4", prompt._replace(format="NVFP4"), {BFLOAT16: prompt})
    for key, value in ((64, 64), (192, 128), (256, 256)):
        step = prompt._replace(widths=(key, value))
        yield row(f"One prompt of 8,192, K of {key} and V of {value}", step, flash)

    for work, usual in (("a chunk of 512 and 63 decodes", mixed), ("64 decodes of 4,096", decodes)):
        step = usual._replace(batch_invariant=True)
        yield row(f"Batch-invariant, {work}", step, {"default": usual}, within("default", 1.15))
    unsplit = {FLASH_3: functools.partial(flash_attention.paged, splits=1)}
    step = Step((1,), (32768,), batch_invariant=True)
    yield row("Batch-invariant, one decode of 32,768", step, unsplit, within(FLASH_3))

    step, older = prompt._replace(first_kernel="prefill_sm80"), {FLASH_2: flash_attention.unpaged}
    yield row("One prompt of 8,192, sm_80 kernel", step, older, as_fast(FLASH_2, LEVEL))
