"""Those of the sweep's shapes that need kernel paths of their own, each with a target."""

import dataclasses
from collections.abc import Iterator
from functools import partial

from benchmarks.harness.results import CEILING, Result, Row, as_fast
from benchmarks.suites.sweep import operations
from benchmarks.suites.sweep.shapes import every_shape

ROWS = (
    ("Store", "FP8 per block, blocks of 256"),
    ("Store", "FP8 per token, heads of 72"),
    ("Decodes", "bfloat16, heads of 72"),
)


def measure(operation: str, shape: str) -> Result:
    result = operations.measure(operations.OPERATIONS[operation], every_shape()[shape])
    return dataclasses.replace(result, targets=[as_fast(CEILING, 0.6)])


def run() -> Iterator[Row]:
    for row in ROWS:
        yield Row(", ".join(row), partial(measure, *row))
