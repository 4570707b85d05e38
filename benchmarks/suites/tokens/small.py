"""Decode-sized stores, where the launch is most of the time.

Eight sets of inputs take turns. They stay in L2, as K and V do when the kernel before made them.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.ceilings import launch_seconds
from benchmarks.harness.results import SGLANG, XLA, Result, Row, as_fast, within
from benchmarks.harness.timing import SMALL_CALLS
from benchmarks.harness.workload import Workload
from benchmarks.suites.tokens.stores import (
    holds_inputs,
    time_sglang_store,
    time_store,
    time_xla_store,
)

TRIVIAL = "trivial kernel"

_TOKENS = {
    "bfloat16": (1, 64, 256),
    "FP8 static": (64,),
    "FP8 per token": (1, 256),
    "INT8 per token": (64,),
    "DSV4_584": (64,),
    "DSV4_528": (256,),
    "INDEX_FP8": (64,),
}


def measure(format: str, tokens: int) -> Result:
    workload = Workload(format, tokens=tokens, sets=8, pool_factor=4096 // tokens)
    seconds, cache = time_store(workload, SMALL_CALLS)
    # XLA launches several kernels for a store, so fewer calls fill the queue, and compile sooner.
    xla_calls = SMALL_CALLS // (4 if workload.recipe else 2)
    rivals = {
        TRIVIAL: launch_seconds(),
        XLA: time_xla_store(workload, xla_calls).seconds,
        SGLANG: time_sglang_store(workload, cache, SMALL_CALLS),
    }
    targets = [within(TRIVIAL, 1.1), as_fast(XLA, 1.7)]
    return Result(seconds, holds_inputs(workload, cache), rivals=rivals, targets=targets)


def run() -> Iterator[Row]:
    for format, counts in _TOKENS.items():
        for tokens in counts:
            work = f"Store, {format}, {tokens} token{'s' * (tokens > 1)}"
            yield Row(work, partial(measure, format, tokens))
