"""Store and load of 65,536 bfloat16 tokens, in every layout."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.results import CEILING, LEVEL, SGLANG, Row, as_fast
from benchmarks.harness.workload import Workload
from benchmarks.suites.tokens.stores import measure_load, measure_store

_HEAD_DIM_LAST = (
    "NHD",
    "HND",
    "HEAD_MAJOR",
    "INTERLEAVED",
    "KV_FIRST",
    "BLOCK_FIRST",
    "PAGE_MAJOR",
)


def run() -> Iterator[Row]:
    for layout in _HEAD_DIM_LAST:
        workload, targets = Workload(layout=layout), [as_fast(CEILING, 0.95)]
        level = as_fast(SGLANG, LEVEL)
        yield Row(f"Store, {layout}", partial(measure_store, workload, [*targets, level]))
        yield Row(f"Load, {layout}", partial(measure_load, workload, targets))
    for layout in ("X_PACKED", "X_PACKED_ASM"):
        workload, targets = Workload(layout=layout, whole_blocks=True), [as_fast(CEILING, 0.75)]
        yield Row(f"Store, {layout}, whole blocks", partial(measure_store, workload, targets))
        yield Row(f"Load, {layout}, whole blocks", partial(measure_load, workload, targets))
