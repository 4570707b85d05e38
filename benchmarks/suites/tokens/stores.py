"""Times a workload's store and load: jaxkv alone, or as a row beside its rivals."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxkv
from benchmarks.baselines import sglang
from benchmarks.baselines.plain_jax import Arrays, PlainCache
from benchmarks.harness.ceilings import memory_seconds
from benchmarks.harness.data import worst_error
from benchmarks.harness.results import CEILING, SGLANG, XLA, Result, Target
from benchmarks.harness.timing import time_reads, time_updates
from benchmarks.harness.workload import Workload


class Stored(NamedTuple):
    """Seconds per store, and the cache that the timed program left."""

    seconds: float
    cache: Any


def time_store(workload: Workload, calls: int | None = None) -> Stored:
    store = functools.partial(jaxkv.store, layer=workload.layer)
    return Stored(*time_updates(store, workload.allocate(), workload.inputs(), calls=calls))


def time_load(workload: Workload, cache: jaxkv.Cache) -> tuple[float, bool]:
    """Seconds per load from a cache that `time_store` filled, and whether it gave the inputs."""
    load = functools.partial(jaxkv.load, layer=workload.layer)
    seconds, outputs = time_reads(load, [(cache, slots) for slots in workload.slot_sets])
    return seconds, _are_inputs(workload, outputs)


def holds_inputs(workload: Workload, cache: jaxkv.Cache) -> bool:
    """Whether every token of every call loads back within the format's rounding."""
    outputs = [jaxkv.load(cache, slots, layer=workload.layer) for slots in workload.slot_sets]
    return _are_inputs(workload, outputs)


def time_xla_store(workload: Workload, calls: int | None = None) -> Stored:
    plain = PlainCache(workload)
    store = jax.jit(plain.store)  # Traced once, however many calls there are.
    return Stored(*time_updates(store, plain.allocate(), workload.inputs(), calls=calls))


def time_xla_load(workload: Workload, cache: Arrays) -> float:
    load = jax.jit(PlainCache(workload).load)
    seconds, outputs = time_reads(load, [(cache, slots) for slots in workload.slot_sets])
    if not _are_inputs(workload, outputs):
        raise RuntimeError("the plain-JAX store or load is wrong")
    return seconds


def time_sglang_store(workload: Workload, cache: jaxkv.Cache, calls: int) -> float | None:
    if workload.packed:
        shape = workload.num_blocks, cache.arrays[0].shape[-1]
        return sglang.packed_store_seconds(workload.format, workload.slot_sets, shape, calls)
    if workload.recipe or workload.layout.startswith("X_PACKED"):
        return None
    pool_slots = workload.num_blocks * workload.spec.block_size
    return sglang.store_seconds(workload.slot_sets, pool_slots, calls)  # Always in its one layout.


def measure_store(workload: Workload, targets: Sequence[Target]) -> Result:
    ours, xla = _both_stored(workload)
    return _store_result(workload, ours, xla.seconds, holds_inputs(workload, ours.cache), targets)


def measure_layered_store(workload: Workload, targets: Sequence[Target]) -> Result:
    """Into each layer of a stacked cache in turn. The rivals take it as one flat pool."""
    xla, layers, slots = time_xla_store(workload).seconds, workload.num_sets, workload.slot_sets[0]
    spec = dataclasses.replace(workload.spec, num_layers=layers)
    cache = jaxkv.allocate(spec, workload.num_blocks // layers)

    def store(cache: jaxkv.Cache, layer: jax.Array, *arrays: jax.Array) -> jaxkv.Cache:
        return jaxkv.store(cache, *arrays, layer=layer)

    inputs = [(np.int32(i), slots, *values) for i, (_, *values) in enumerate(workload.inputs())]
    ours = Stored(*time_updates(store, cache, inputs))
    load = jax.jit(jaxkv.load)
    correct = _are_inputs(workload, [load(ours.cache, slots, layer=i) for i in range(layers)])
    return _store_result(workload, ours, xla, correct, targets)


def measure_load(workload: Workload, targets: Sequence[Target]) -> Result:
    ours, xla = _both_stored(workload)
    seconds, correct = time_load(workload, ours.cache)
    rivals = {CEILING: memory_seconds(workload.nbytes), XLA: time_xla_load(workload, xla.cache)}
    return Result(seconds, correct, workload.nbytes, rivals, targets)


def _store_result(
    workload: Workload, ours: Stored, xla: float, correct: bool, targets: Sequence[Target]
) -> Result:
    rivals = {
        CEILING: memory_seconds(workload.nbytes),
        XLA: xla,
        SGLANG: time_sglang_store(workload, ours.cache, workload.num_sets),
    }
    return Result(ours.seconds, correct, workload.nbytes, rivals, targets)


@functools.lru_cache(maxsize=1)
def _both_stored(workload: Workload) -> tuple[Stored, Stored]:
    """Kept, so that a load's row reads the caches that the store's row filled."""
    return time_store(workload), time_xla_store(workload)


def _are_inputs(workload: Workload, outputs: Sequence[Any]) -> bool:
    expected = [values for _, *values in workload.inputs()]
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(expected), strict=True)
    return all(float(worst_error(*pair)) <= workload.tolerance for pair in pairs)
