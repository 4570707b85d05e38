"""DeepSeek's attention: dense over a latent cache, and sparse over the top k of 32,768 tokens.

Every rival reads the pool that jaxkv stored, and a row is correct only if their outputs agree.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.baselines import flash_mla
from benchmarks.baselines import plain_attention as plain
from benchmarks.baselines.flash_mla import BLOCK, VALUE_DIM
from benchmarks.baselines.libraries import Timed
from benchmarks.harness.ceilings import memory_seconds
from benchmarks.harness.data import normal, rotation, size, worst_error
from benchmarks.harness.results import CEILING, FLASH_MLA, LEVEL, XLA, Result, Row, Target, as_fast
from benchmarks.harness.rivals import try_rival
from benchmarks.harness.timing import time_reads
from benchmarks.suites.attention.decode import TOLERANCE
from jaxkv import formats, sparse

_latent = functools.partial(jaxkv.CacheSpec.latent, block_size=BLOCK)
MLA = _latent(format=jnp.bfloat16, width=576)

POOL_BYTES = 1 << 31
MAX_CALLS = 128
"""In one program. That many of the smallest row's calls read three times an H100's L2."""


class Step(NamedTuple):
    """One call: the last `tokens` of each sequence attend to all of it, or to `top_k` of it."""

    lengths: tuple[int, ...]
    heads: int
    tokens: int = 1
    top_k: int | None = None
    spec: jaxkv.CacheSpec = MLA

    @property
    def scale(self) -> float:
        return self.spec.head_dim**-0.5

    @property
    def prefill(self) -> bool:
        return self.tokens > 2

    @property
    def nbytes(self) -> int:
        """That a decode reads from the cache."""
        rows = len(self.lengths) * self.top_k if self.top_k else sum(self.lengths)
        return rows * self.spec.bytes_per_block // BLOCK

    def tiny(self) -> "Step":
        lengths = tuple(min(length, 2 * BLOCK) for length in self.lengths[:2])
        return self._replace(lengths=lengths, tokens=min(self.tokens, 3), top_k=self.top_k and 8)


class Inputs(NamedTuple):
    query: jax.Array
    cache: jaxkv.Cache
    batches: list[tuple[jax.Array, ...]]  # for each call, `(tables, lengths)` or `(slots,)`


@functools.lru_cache(maxsize=1)
def pool(spec: jaxkv.CacheSpec) -> jaxkv.Cache:
    blocks = size(POOL_BYTES // max(spec.bytes_per_block, MLA.bytes_per_block), tiny=8)

    @functools.partial(jax.jit, donate_argnums=0)
    def fill(cache: jaxkv.Cache) -> jaxkv.Cache:
        shape, seeds = (blocks * BLOCK, spec.num_heads, spec.head_dim), [1, 2][: 1 + _has_v(spec)]
        return jaxkv.store(cache, jnp.arange(shape[0]), *(normal(shape, seed=x) for x in seeds))

    return fill(jaxkv.allocate(spec, blocks))


def make_inputs(step: Step) -> Inputs:
    """The calls' tables go round the pool's blocks, in random order."""
    cache, lengths, rng = pool(step.spec), np.array(step.lengths), np.random.default_rng(0)
    used = np.arange(0, lengths.max(), BLOCK) < lengths[:, None]
    count = size(3, tiny=2) if step.prefill else min(rotation(step.nbytes), MAX_CALLS)
    batches = []
    for blocks in np.resize(rng.permutation(cache.num_blocks), (count, used.sum())):
        tables = np.full(used.shape, -1)
        tables[used] = blocks
        batch = (_some_slots(rng, step, tables),) if step.top_k else (tables, lengths)
        batches.append(jax.device_put(tuple(x.astype(np.int32) for x in batch)))
    return Inputs(
        normal((len(lengths), step.tokens, step.heads, step.spec.head_dim)), cache, batches
    )


def _some_slots(rng: np.random.Generator, step: Step, tables: np.ndarray) -> np.ndarray:
    """In rising order of position, as `select` gives them: one from each of `top_k` equal runs."""
    assert step.top_k
    run = step.lengths[0] // step.top_k
    offsets = rng.integers(run, size=(len(tables), step.tokens, step.top_k), dtype=np.int32)
    positions = offsets + np.arange(step.top_k, dtype=np.int32) * run
    slots = (tables[:, :, None] * BLOCK + np.arange(BLOCK)).reshape(len(tables), 1, -1)
    return np.take_along_axis(slots, positions, -1)


def _has_v(spec: jaxkv.CacheSpec) -> bool:
    return spec.value_dim != 0


@functools.partial(jax.jit, static_argnums=4)
def _error(
    output: jax.Array, query: jax.Array, cache: jaxkv.Cache, batch: Sequence[jax.Array], step: Step
) -> jax.Array:
    """Of 4 tokens from the first to the last, against float32 attention."""

    def attend(at: tuple[jax.Array, jax.Array]) -> jax.Array:
        if step.top_k:
            slots = batch[0][at]
        else:
            (tables, lengths), (row, token) = batch, at
            slots = (tables[row, :, None] * BLOCK + jnp.arange(BLOCK)).ravel()
            slots = jnp.where(
                jnp.arange(len(slots)) <= lengths[row] - step.tokens + token, slots, -1
            )
        rows: Any = jaxkv.load(cache, slots, dtype=jnp.float32)
        key, value = rows if _has_v(step.spec) else (rows, rows[..., :VALUE_DIM])
        grouped = query[at].reshape(step.spec.num_heads, -1, step.spec.head_dim)
        logits = (grouped * key[:, :, None]).sum(-1, keepdims=True) * step.scale
        weights = jax.nn.softmax(logits, axis=0, where=slots[:, None, None, None] >= 0)
        return (weights * value[:, :, None]).sum(0)

    sample = jnp.divmod(jnp.arange(4) * (len(query) * step.tokens - 1) // 3, step.tokens)
    return worst_error(output[sample], jax.lax.map(attend, sample))


@jax.jit
def _agree(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    """In every token."""
    return worst_error(*(x.reshape(-1, *x.shape[2:]) for x in (theirs, ours))) < TOLERANCE


def time_jaxkv(step: Step, inputs: Inputs) -> Timed:
    options: Any = {"scale": step.scale, "value_dim": None if _has_v(step.spec) else VALUE_DIM}
    attend: Callable[..., jax.Array] = sparse.attend if step.top_k else jaxkv.attend
    calls = [(inputs.query, inputs.cache, *batch) for batch in inputs.batches]
    seconds, outputs = time_reads(jax.jit(functools.partial(attend, **options)), calls)
    return seconds, outputs[0]


def time_plain(step: Step, inputs: Inputs) -> Timed:
    attend: Callable[..., jax.Array]
    attend = plain.sparse_with_products if step.top_k else plain.latent_with_products
    calls = [(inputs.query, *inputs.cache.arrays, *batch) for batch in inputs.batches]
    seconds, outputs = time_reads(jax.jit(functools.partial(attend, scale=step.scale)), calls)
    return seconds, outputs[0]


def time_flash(step: Step, inputs: Inputs) -> Timed | None:
    if not flash_mla.available():
        return None
    rival = flash_mla.sparse if step.top_k else flash_mla.dense
    return rival(inputs.query, inputs.cache.arrays[0], inputs.batches, step.scale)


def measure(step: Step, rivals: Sequence[str], targets: Sequence[Target]) -> Result:
    step = size(step, tiny=step.tiny())
    inputs, nbytes = make_inputs(step), None if step.prefill else step.nbytes
    seconds, output = time_jaxkv(step, inputs)
    correct = bool(_error(output, inputs.query, inputs.cache, inputs.batches[0], step) < TOLERANCE)
    times: dict[str, float | None] = {CEILING: memory_seconds(nbytes)} if nbytes else {}
    for name in rivals:
        timed = try_rival({XLA: time_plain, FLASH_MLA: time_flash}[name], step, inputs)
        times[name] = timed[0] if timed else None
        if timed and not _agree(output, timed[1]):
            print(f"{name} and jaxkv disagree")
            correct = False
    return Result(seconds, correct, nbytes, times, targets)


def run() -> Iterator[Row]:
    def row(work: str, step: Step, rivals: Sequence[str], factor: float | None = None) -> Row:
        targets = [as_fast(FLASH_MLA, factor)] if factor else []
        return Row(f"{work}, {step.heads} heads", functools.partial(measure, step, rivals, targets))

    flash, both, context = [FLASH_MLA], [XLA, FLASH_MLA], (32768,)
    decodes = Step((4096,) * 64, 16)
    yield row("MLA, 64 x 4,096", decodes, both, 1.1)
    yield row("MLA, 64 x 4,096", decodes._replace(heads=128), both, LEVEL)
    lengths = np.random.default_rng(0).lognormal(7.9, 0.9, 64).astype(int) + 1
    yield row("MLA, 64 of uneven lengths", Step(tuple(lengths.tolist()), 16), flash)
    yield row("MLA, 64 x 4,096, 2 query tokens", decodes._replace(tokens=2), flash)
    for heads, factor in ((16, 1.1), (128, LEVEL)):
        step = Step(context, heads, tokens=4096, top_k=2048)
        yield row("Top-2,048, bfloat16, a chunk of 4,096", step, flash, factor)

    packed = Step(context * 64, 16, top_k=2048, spec=_latent(format=formats.DSV32_656))
    for heads, rivals, factor in ((16, flash, 2), (64, both, 1.2), (128, both, LEVEL)):
        yield row("Top-2,048, DSV32_656, batch 64", packed._replace(heads=heads), rivals, factor)
    for heads in (16, 64, 128):
        step = packed._replace(lengths=context, heads=heads)
        yield row("Top-2,048, DSV32_656, batch 1", step, flash, 1.5)

    step = decodes._replace(spec=_latent(format=jnp.bfloat16, width=640))
    yield row("MLA, 64 x 4,096, rows of 640", step, [])
    llama = jaxkv.CacheSpec(block_size=BLOCK, num_heads=8, head_dim=128)
    step = Step(context * 16, 32, top_k=2048, spec=llama)
    yield row("Top-2,048, 8 K and V heads of 128, batch 16", step, [])
    step = Step(context * 64, 64, top_k=512, spec=_latent(format=formats.DSV4_584))
    yield row("Top-512, DSV4_584, batch 64", step, flash)
    for format in (formats.DSV41_528, formats.DSV41_288):
        yield row(f"Top-512, {format}, batch 64", step._replace(spec=_latent(format=format)), [])
    yield row("MLA, a chunk of 512 on 7,680 cached", Step((8192,), 16, tokens=512), flash)
