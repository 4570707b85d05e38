"""Store and load of 65,536 tokens in the quantized formats, from and to bfloat16."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp

from benchmarks.harness.results import CEILING, LEVEL, SGLANG, XLA, Row, as_fast
from benchmarks.harness.workload import RECIPES, Workload
from benchmarks.suites.tokens.stores import measure_layered_store, measure_load, measure_store

_TIMES_SGLANG = {"DSV4_584": 2.0, "DSV4_528": 2.0, "INDEX_FP8": 1.7}
_SCALE_BYTES = 56_000_000  # An H100's L2 holds 50 MB.
_SHARES = {"NVFP4": 0.75, "DSV41_528": 0.75, "DSV41_288": 0.75}


def _past_l2(workload: Workload) -> Workload:
    """With a pool whose scales do not fit in L2, if its pages keep them apart from the codes."""
    recipe = workload.recipe
    if not (recipe and recipe.packed) or workload.format == "DSV32_656":
        return workload
    sets, token_bytes = max(workload.num_sets, 16), recipe.width // recipe.group
    scale_bytes = sets * workload.tokens * token_bytes * jnp.dtype(recipe.scale).itemsize
    return dataclasses.replace(workload, sets=sets, pool_factor=-(-_SCALE_BYTES // scale_bytes))


def run() -> Iterator[Row]:
    for name, recipe in RECIPES.items():
        per_block = recipe.per == "block"
        workload = _past_l2(Workload(name, whole_blocks=per_block))
        share = 0.6 if per_block else 0.7 if name.startswith("INDEX") else _SHARES.get(name, 0.85)
        targets = [as_fast(CEILING, share)]
        peer = [as_fast(SGLANG, _TIMES_SGLANG[name])] if name in _TIMES_SGLANG else []
        level = [as_fast(XLA, LEVEL)] if name.startswith("INDEX") else []
        work = f"{name}, whole blocks" if per_block else name
        yield Row(f"Store, {work}", partial(measure_store, workload, targets + peer))
        yield Row(f"Load, {work}", partial(measure_load, workload, targets + level))
    # As a prefill writes them: neighbouring tokens then share their scales' sectors.
    for name in ("DSV41_528", "DSV4_584", "DSV32_656", "INDEX_FP8", "INDEX_FP4"):
        workload = Workload(name, whole_blocks=True)
        yield Row(f"Store, {name}, whole blocks", partial(measure_store, workload, []))
        yield Row(f"Load, {name}, whole blocks", partial(measure_load, workload, []))
    # A traced layer, and the same slots in each.
    for name in ("DSV4_584", "DSV4_528"):
        workload = Workload(name, sets=16, pool_factor=8, layered=True)
        measure = partial(measure_layered_store, workload, [as_fast(CEILING, 0.8)])
        yield Row(f"Store, {name}, 16 layers", measure)
