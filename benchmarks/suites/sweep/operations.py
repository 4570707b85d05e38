"""Times each operation on each shape. Its ceiling counts no bytes or arithmetic for padding."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness.ceilings import link_seconds, matrix_seconds, memory_seconds
from benchmarks.harness.data import normal, relative_error
from benchmarks.harness.results import CEILING, Result, Row
from benchmarks.harness.timing import time_reads, time_updates
from benchmarks.suites.sweep.batches import Batch, Pool, pool_of
from benchmarks.suites.sweep.shapes import Shape, shapes

_LATENT_VALUES = 512
_OFFLOADED_BYTES = 32 << 20

_load = jax.jit(jaxkv.load)


def store(pool: Pool) -> Result:
    inputs = [(batch.slots, *batch.values) for batch in pool.batches]
    seconds, cache = time_updates(jaxkv.store, pool.empty(), inputs)
    correct = all(pool.matches(_load(cache, batch.slots), batch) for batch in pool.batches)
    return _in_memory(seconds, correct, pool.value_bytes + pool.stored_bytes)


def load(pool: Pool) -> Result:
    cache = pool.filled()
    seconds, outputs = time_reads(jaxkv.load, [(cache, batch.slots) for batch in pool.batches])
    correct = all(map(pool.matches, outputs, pool.batches))
    return _in_memory(seconds, correct, pool.value_bytes + pool.stored_bytes)


def rotate_and_store(pool: Pool) -> Result:
    """By a quarter turn, which only swaps the halves of a head and negates one."""
    query, last = _query(pool, len(pool.batches[0].slots)), pool.batches[-1]
    sin = jnp.ones((len(query), query.shape[-1] // 2))
    inputs = [(x.slots, (query, *x.values), 0 * sin, sin) for x in pool.batches]

    def update(state: tuple[jaxkv.Cache, jax.Array], *arguments: jax.Array) -> Any:
        return jaxkv.rotate_and_store(state[0], *arguments)

    def turned(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([-second, first], axis=-1)

    seconds, (cache, output) = time_updates(update, (pool.empty(), 0 * query), inputs)
    expected = last._replace(values=(turned(last.values[0]), last.values[1]))
    correct = pool.matches(_load(cache, last.slots), expected)
    correct &= bool(jnp.array_equal(output[: pool.tokens], turned(query[: pool.tokens])))
    other_bytes = 2 * (query.nbytes + sin.nbytes) * pool.tokens // len(query)
    return _in_memory(seconds, correct, pool.value_bytes + pool.stored_bytes + other_bytes)


def copy_blocks(pool: Pool) -> Result:
    pairs = list(zip(pool.batches[::2], pool.batches[1::2], strict=True))
    inputs = [(source.blocks, target.blocks) for source, target in pairs]
    seconds, cache = time_updates(jaxkv.copy_blocks, pool.filled(), inputs, calls=6)
    correct = all(pool.matches(_load(cache, target.slots), source) for source, target in pairs)
    return _in_memory(seconds, correct, 2 * pool.blocks * pool.shape.spec.bytes_per_block)


def offload(pool: Pool) -> Result:
    spec, cache = pool.shape.spec, pool.filled()
    count = min(pool.blocks, _OFFLOADED_BYTES // spec.bytes_per_block)
    src, dst = pool.batches[0].blocks[:count], np.arange(count, dtype=np.int32)
    slots = [(x[:, None] * spec.block_size + np.arange(spec.block_size)) for x in (src, dst)]
    if pool.shape.padded:
        src, dst = (np.pad(x, (0, count), constant_values=-1) for x in (src, dst))
    host = jaxkv.allocate_like(cache, count, memory="pinned_host")
    seconds, host = time_updates(
        lambda host, cache, *ids: jaxkv.transfer_blocks(cache, host, *ids),
        host,
        [(cache, src, dst)],
        calls=2,
    )
    same = jax.tree.map(jnp.array_equal, _load(cache, slots[0]), _load(host, slots[1]))
    nbytes = count * spec.bytes_per_block
    ceiling = link_seconds(nbytes, to_host=True)
    return Result(seconds, jax.tree.all(same), nbytes, {CEILING: ceiling})


def decodes(pool: Pool) -> Result:
    cache, query = pool.filled(), _query(pool, len(pool.batches[0].lengths))[:, None]
    inputs = [(query, cache, batch.tables, batch.lengths) for batch in pool.batches]
    seconds, outputs = time_reads(_attend, inputs)
    correct = _attends(query[0, 0], cache, pool.batches[-1], outputs[-1][0, 0])
    ceiling = max(memory_seconds(pool.stored_bytes), _arithmetic_seconds(pool.shape, pool.tokens))
    return Result(seconds, correct, pool.stored_bytes, {CEILING: ceiling})


def prompts(pool: Pool) -> Result:
    """Every sequence whole, in one flat batch."""
    cache, batch = pool.filled(), pool.batches[0]
    query, starts = _query(pool, len(batch.slots)), np.cumsum([0, *batch.lengths], dtype=np.int32)
    seconds, [output] = time_reads(_attend, [(query, cache, batch.tables, batch.lengths, starts)])
    last = starts[1] - 1
    pairs = sum(n * (n + 1) // 2 for n in batch.lengths.tolist())
    nbytes = pool.stored_bytes + (query.nbytes + output.nbytes) * pool.tokens // len(query)
    ceiling = max(memory_seconds(nbytes), _arithmetic_seconds(pool.shape, pairs))
    correct = _attends(query[last], cache, batch, output[last])
    return Result(seconds, correct, rivals={CEILING: ceiling})


def _in_memory(seconds: float, correct: bool, nbytes: int) -> Result:
    return Result(seconds, correct, nbytes, {CEILING: memory_seconds(nbytes)})


def _query(pool: Pool, tokens: int) -> jax.Array:
    shape = pool.shape
    return normal((tokens, shape.query_heads, shape.spec.head_dim), shape.query_dtype, seed=999)


def _attend(query: jax.Array, cache: jaxkv.Cache, *indices: Any) -> Any:
    tables, lengths, *starts = indices
    options: dict[str, Any] = {"query_starts": starts[0]} if starts else {}
    if cache.spec.value_dim == 0:
        options |= {"value_dim": _LATENT_VALUES, "scale": query.shape[-1] ** -0.5}
    return jaxkv.attend(query, cache, tables, lengths, **options)


def _arithmetic_seconds(shape: Shape, pairs: int) -> float:
    """For that many pairs of a query token and a key."""
    key, value, *_ = *shape.widths, _LATENT_VALUES
    return matrix_seconds(2 * pairs * shape.query_heads * (key + value))


def _attends(query: jax.Array, cache: jaxkv.Cache, batch: Batch, output: jax.Array) -> bool:
    """Whether `output` is float32 attention of one token over the batch's first sequence."""
    positions = np.arange(batch.lengths[0])[None]
    return bool(_error(query, cache, batch.tables[:1], positions, output) < 0.02)


@jax.jit
def _error(
    query: jax.Array, cache: jaxkv.Cache, table: jax.Array, positions: jax.Array, output: jax.Array
) -> jax.Array:
    [slots] = jaxkv.slots_for(table, positions, cache.spec.block_size)
    sides = [x[:, :, None] for x in jax.tree.leaves(jaxkv.load(cache, slots, dtype=jnp.float32))]
    key, value = sides[0], sides[-1][..., : output.shape[-1]]
    grouped = query.reshape(cache.spec.num_heads, -1, query.shape[-1])
    logits = (grouped * key).sum(-1, keepdims=True) * query.shape[-1] ** -0.5
    return relative_error(output, (jax.nn.softmax(logits, axis=0) * value).sum(0))


def measure(operation: Callable[[Pool], Result], shape: Shape) -> Result:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxkv.SlowPathWarning)
        result = operation(pool_of(shape))
    for warning in caught:
        if warning.category is not jaxkv.SlowPathWarning:
            warnings.warn(warning.message, stacklevel=1)
    warned = any(warning.category is jaxkv.SlowPathWarning for warning in caught)
    return dataclasses.replace(result, slow_path=warned)


OPERATIONS = {
    "Store": store,
    "Load": load,
    "Rotate and store": rotate_and_store,
    "Copy blocks": copy_blocks,
    "Offload": offload,
    "Decodes": decodes,
    "Prompts": prompts,
}


def run() -> Iterator[Row]:
    for name, shape in shapes().items():
        for title, operation in OPERATIONS.items():
            # It needs V, and Q, K and V of one type.
            rotates = len(shape.widths) == 2 and shape.query_dtype == jnp.bfloat16
            if operation is not rotate_and_store or rotates:
                yield Row(f"{title}: {name}", partial(measure, operation, shape))
