"""Batches over caches whose unwritten bytes are all 0xFF, which is NaN in every float type."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
import reference
from helpers import to_cache
from reference import BF16, F32, Spec, Twin
from reference.attention import attend, slots_of

import jaxkv
from jaxkv._attention import kernels

BASE = Spec("bf16", S=16, H=2, D=32)
LENGTHS = (0, 1, 37, 64, 150)
ON_GPU = jax.default_backend() == "gpu"
KERNELS = [name for name in kernels.KERNELS if "latent" not in name] if ON_GPU else ["decode"]
"""Where the choice starts. The CPU back end has one set of loops for them all."""
_STATIC = ("scale", "window", "soft_cap", "value_dim", "return_lse", "batch_invariant")

each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_prefill_kernel = pytest.mark.parametrize("kernel", KERNELS[-3:])  # for what "decode" passes on


@functools.cache
def jitted(kernel="decode", static=_STATIC):
    def call(*arguments, **options):
        with kernels.starting_at(kernel):
            return jaxkv.attend(*arguments, **options)

    return jax.jit(call, static_argnames=static)


@dataclasses.dataclass
class Batch:
    """Sequences in scattered blocks, with -1 in the unused part of each table."""

    query: np.ndarray
    twin: Twin
    tables: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray | None = None

    def arguments(self):
        return self.query, to_cache(self.twin), self.tables, self.lengths

    def slots(self, row):
        return slots_of(self.twin, self.tables[row])[: self.lengths[row]]

    def expected(self, **options):
        arguments = self.query, self.twin, self.tables, self.lengths
        return attend(*arguments, query_starts=self.starts, **options)

    def run(self, kernel="decode", **options):
        return jitted(kernel)(*self.arguments(), query_starts=self.starts, **options)

    def check(self, kernel="decode", **options):
        """Compares the output and its lse with the reference, and returns both."""
        output, lse = self.run(kernel, return_lse=True, **options)
        expected, expected_lse = self.expected(return_lse=True, **options)
        assert (output.dtype, lse.dtype, lse.shape) == (self.query.dtype, F32, output.shape[:-1])
        assert_close(output, expected)
        np.testing.assert_allclose(lse, expected_lse, atol=1e-2, rtol=1e-3, equal_nan=False)
        return output, lse


def unwritten(rng, spec, num_blocks, gain=1):
    twin = Twin(spec, num_blocks)
    for array in twin.moving:
        array.view(np.uint8)[...] = 0xFF
    for scales, size in zip(twin.scales if spec.static else (), (1, gain)):
        scales[...] = rng.uniform(0.04, 0.1, scales.shape) * size
    return twin


def write_random(rng, twin, slots, gain=1):
    """Sizes differ by row, and by group where a format has those, so that its scales do."""
    spec = twin.spec
    group = spec.kind.group if spec.packed or spec.fp4 else max(spec.widths)
    for layer in range(twin.num_layers):
        shape = 2, len(slots), spec.H, -(-max(spec.widths) // group)
        sizes = np.exp2(rng.uniform(-2, 0.5, shape)).astype(F32).repeat(group, -1)
        key, *value = (
            s[..., :w] * rng.standard_normal((*s.shape[:2], w), F32)
            for s, w in zip(sizes, spec.widths)
        )
        reference.store(twin, slots, key, *((x * gain).astype(F32) for x in value), layer=layer)


def make_batch(
    rng, spec=BASE, lengths=LENGTHS, T=1, group=3, dtype=BF16, window=None, gain=1, padding=0
):
    """Only the tokens that some query sees are written. `gain` multiplies V.

    A list of `T` makes a flat batch, followed by that many rows of `padding` that hold NaN.
    """
    counts = [-(-length // spec.S) for length in lengths]
    twin = unwritten(rng, spec, sum(counts) + 2, gain)
    free = iter(rng.permutation(twin.num_blocks))
    tables = np.full((len(lengths), max(counts) + 1), -1, np.int32)
    written = []
    for table, count, length, tokens in zip(tables, counts, lengths, np.resize(T, len(lengths))):
        table[:count] = list(itertools.islice(free, count))
        first = max(length - int(tokens) + 1 - window, 0) if window else 0
        written.append(slots_of(twin, table)[first:length])
    write_random(rng, twin, np.concatenate(written), gain)

    starts = np.cumsum([0, *T], dtype=np.int32) if np.ndim(T) else None
    shape = (starts[-1] + padding,) if np.ndim(T) else (len(lengths), T)
    query = rng.standard_normal((*shape, spec.H * group, spec.D), F32).astype(dtype)
    query[len(query) - padding :] = np.nan
    return Batch(query, twin, tables, np.array(lengths, np.int32), starts)


def with_values(values, T=1, format="bf16", dtype=BF16):
    """One head. Each sequence's V is one number for each token, and the query is 0."""
    lengths = list(map(len, values))
    spec = Spec(format, S=16, H=1, D=16)
    batch = make_batch(np.random.default_rng(0), spec, lengths, T, group=1, dtype=dtype)
    for scales in batch.twin.scales:
        scales[...] = 2.0**-4 if spec.static else 0
    slots = np.concatenate([batch.slots(row) for row in range(len(values))])
    rows = np.concatenate(values).astype(F32)[:, None, None].repeat(spec.D, -1)
    reference.store(batch.twin, slots, np.ones_like(rows), rows)
    batch.query[...] = 0
    return batch


def random_trees(rng, counts, width):
    """A flat batch's mask: each token sees itself and its ancestors. Spare columns are random."""
    masks = []
    for count in counts:
        mask = rng.random((count, width)) < 0.5
        for node in range(count if count <= width else 0):
            mask[node, :count] = mask[rng.integers(node), :count] if node else False
            mask[node, node] = True
        masks.append(mask)
    return np.concatenate(masks)


def assert_close(actual, expected):
    """Each head of each token is within rounding, and exactly zero where it should be."""
    assert actual.shape == expected.shape
    tolerance = 1e-5 if actual.dtype == F32 else 1e-2
    error = np.linalg.norm(np.asarray(actual).astype(np.float64) - expected, axis=-1)
    np.testing.assert_array_less(error, tolerance * np.linalg.norm(expected, axis=-1) + 1e-300)
