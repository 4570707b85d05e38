"""The example engine serves 200 requests, with jaxkv's cache and attention and with plain JAX's.

As many clients as the batch has rows each send a request, and the next once it is answered. Times
are by the wall clock, so they include the scheduler, but not compilation.
"""

import dataclasses
import functools
import itertools
import operator
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from serving.engine import Engine
from serving.llama import Llama
from serving.scheduler import Sequence

import jaxkv
from benchmarks.baselines import plain_serving
from benchmarks.harness.data import size
from benchmarks.harness.results import XLA, Result, Row, as_fast
from benchmarks.harness.timing import WARM_UPS
from benchmarks.suites.serving import workload

FORMATS = {"bfloat16": jnp.bfloat16, "FP8": jaxkv.formats.Scaled(jnp.float8_e4m3fn, "token")}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainLlama(Llama):
    """Runs none of jaxkv's kernels: its cache only holds the two arrays."""

    def forward_ragged(
        self,
        cache: jaxkv.Cache,
        tokens: jax.Array,
        tables: jax.Array,
        lengths: jax.Array,
        starts: jax.Array,
    ) -> tuple[jaxkv.Cache, jax.Array]:
        sizes = cache.spec.block_size, len(tokens), workload.limits().max_prompts
        step = plain_serving.Step.of(tables, lengths, starts, *sizes)

        def attention(cache: jaxkv.Cache, *arguments: Any) -> tuple[jaxkv.Cache, jax.Array]:
            pools, output = plain_serving.attention(step, cache.arrays, *arguments)
            return jaxkv.wrap(cache.spec, *pools), output

        return self.run_layers(cache, tokens, step.positions, attention)


class Run(NamedTuple):
    seconds: float
    first_token: float  # the median wait for it
    completions: list[list[int]]


def serve(engine: Engine, requests: list[workload.Request]) -> Run:
    for _ in range(WARM_UPS):
        engine.warm_up()
    sequences: list[Sequence] = []
    scheduler, sent, waits = engine.scheduler, {}, []
    unsent, start = iter(requests), time.perf_counter()
    while len(sequences) < len(requests) or scheduler.num_unfinished:
        for request in itertools.islice(
            unsent, engine.limits.batch_size - scheduler.num_unfinished
        ):
            sequences.append(engine.add(*request))
            sent[sequences[-1]] = time.perf_counter()
        for sequence, _, _ in engine.step().rows:
            if sequence in sent and sequence.completion:
                waits.append(time.perf_counter() - sent.pop(sequence))
    seconds = time.perf_counter() - start
    return Run(seconds, statistics.median(waits), [x.completion for x in sequences])


def agreement(ours: Run, theirs: Run) -> float:
    """How often the two choose the same token after the same tokens.

    Rounding turns some close choices of a random model, and two answers then part for good. Right
    prompts with wrong decodes would give about a half.
    """
    pairs = list(zip(ours.completions, theirs.completions, strict=True))
    same = sum(sum(itertools.takewhile(bool, map(operator.eq, *pair))) for pair in pairs)
    return same / (same + sum(a != b for a, b in pairs))


def run() -> Iterator[Row]:
    model = functools.cache(workload.random_model)

    @functools.cache
    def served(kind: type[Llama], format: str, reuse: bool) -> Run:
        engine = Engine(kind(**vars(model())), workload.limits(), FORMATS[format], reuse=reuse)
        return serve(engine, workload.requests())

    def result(format: str, reuse: bool, time_of: Callable[[Run], float]) -> Result:
        ours, theirs = served(Llama, format, reuse), served(PlainLlama, "bfloat16", reuse)
        correct = agreement(ours, theirs) > size(0.65, tiny=0.9)
        return Result(time_of(ours), correct, rivals={XLA: time_of(theirs)})

    def throughput(format: str, reuse: bool) -> Result:
        return dataclasses.replace(
            result(format, reuse, lambda run: run.seconds),
            targets=[] if reuse else [as_fast(XLA, 1.5)],
            tokens=sum(map(len, served(Llama, format, reuse).completions)),
        )

    first_token = functools.partial(result, time_of=lambda run: run.first_token)
    for work, measure in (("200 requests", throughput), ("Median first token", first_token)):
        for reuse, format in itertools.product((False, True), FORMATS):
            name = f"{work}, {format}{', prefix cache' * reuse}"
            yield Row(name, functools.partial(measure, format, reuse))
