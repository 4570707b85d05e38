"""Batches for `select` whose scores are exact in float32, so that one choice is right."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import reference
from helpers import assert_bytes, to_cache
from reference import E4M3, F32, Spec, Twin
from reference import indexer as model

from jaxkv import sparse
from jaxkv._sparse import indexer_plan

ON_GPU = jax.default_backend() == "gpu"
KERNELS = indexer_plan.KERNELS[: None if ON_GPU else 1]
"""Where the choice starts. The CPU back end has one set of loops for them all."""

each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def keys_of(format="INDEX_FP8", S=16, D=128, **options):
    return Spec(format, S=S, H=1, D=D, value_dim=0, **options)


@functools.cache
def jitted(kernel=KERNELS[0]):
    def call(*arguments, **options):
        token = indexer_plan.first_choice.set(kernel)
        try:
            return sparse.select(*arguments, **options)
        finally:
            indexer_plan.first_choice.reset(token)

    return jax.jit(call, static_argnums=5)


@dataclasses.dataclass
class Batch:
    query: np.ndarray
    weights: np.ndarray
    twin: Twin
    tables: np.ndarray
    counts: np.ndarray
    starts: np.ndarray | None = None

    def arguments(self):
        return self.query, self.weights, to_cache(self.twin), self.tables, self.counts

    def slots(self, row, positions):
        return reference.slots_for(self.tables[[row]], [positions], self.twin.spec.S)[0]

    def scores(self, **options):
        arguments = self.query, self.weights, self.twin, self.tables, self.counts
        return model.scores(*arguments, query_starts=self.starts, **options)

    def expected(self, k, **options):
        return model.top_k(self.scores(**options), k)

    def run(self, k, kernel=KERNELS[0], **options):
        positions = jitted(kernel)(*self.arguments(), k, query_starts=self.starts, **options)
        return np.asarray(positions)

    def check(self, k, kernel=KERNELS[0], **options):
        positions = self.run(k, kernel, **options)
        assert_bytes(positions, self.expected(k, **options))
        return positions


def make_batch(
    rng, spec=None, lengths=(0, 1, 37, 300), T=1, heads=64, dtype=E4M3, padding=0, exact=True
):
    """Causal tokens at the end of sequences in scattered blocks. Every slot holds a key.

    A list of `T` makes a flat batch, followed by that many rows of `padding` that hold NaN.
    Values are small integers times powers of two, unless `exact` is false.
    """
    spec = spec or keys_of()

    def draw(limit, *shape):
        values = rng.integers(-limit, limit + 1, shape) if exact else rng.standard_normal(shape)
        return values.astype(F32)

    used = np.arange(0, max(lengths) + 2 * spec.S, spec.S) < np.array(lengths)[:, None]
    twin = Twin(spec, int(used.sum()) + 2)
    tables = np.full(used.shape, -1, np.int32)
    tables[used] = rng.permutation(twin.num_blocks)[2:]
    for layer in range(twin.num_layers):
        shape = twin.num_slots, 1
        sizes = rng.integers(-1, 1, (*shape, 1)) + rng.integers(2, size=(*shape, spec.D // 32 + 1))
        keys = draw(4, *shape, spec.D) * np.exp2(sizes, dtype=F32).repeat(32, -1)[..., : spec.D]
        reference.store(twin, np.arange(twin.num_slots), keys, layer=layer)

    if np.ndim(T):
        starts = np.cumsum([0, *T], dtype=np.int32)
        ends = [np.arange(n - tokens, n) + 1 for n, tokens in zip(lengths, T)]
        counts = np.concatenate([*ends, np.full(padding, max(lengths))])
    else:
        starts, counts = None, np.array(lengths)[:, None] + np.arange(1 - T, 1)
    query = draw(3, *counts.shape, heads, spec.D).astype(dtype)
    query[len(query) - padding :] = np.nan
    return Batch(
        query, draw(8, *counts.shape, heads), twin, tables, counts.astype(np.int32), starts
    )
