"""Latent caches, and lists of slots into caches whose other bytes are all NaN."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from attention_helpers import ON_GPU, assert_close, unwritten, write_random
from helpers import to_cache
from reference import BF16, F32, Spec, Twin
from reference.attention import sparse_attend

from jaxkv import sparse
from jaxkv._attention import kernels

KERNELS = ["latent", "latent_sm80", "generic"] if ON_GPU else ["latent"]
"""Where the choice starts, for `attend` on a latent cache and for `sparse.attend`."""

_SLOW = pytest.mark.long_context  # The generic kernel takes a long row in many passes.

each_kernel = pytest.mark.parametrize(
    "kernel", [pytest.param(x, marks=[_SLOW] * (x == "generic")) for x in KERNELS]
)
each_fast_kernel = pytest.mark.parametrize("kernel", KERNELS[:2])


def latent(format="bf16", D=576, S=64, H=1, **changes):
    """A packed format has its own D."""
    return Spec(format, S=S, H=H, D=D, value_dim=0, **changes)


def mla(spec, value_dim=512):
    """The keywords that a cache without V needs. The scale is not the usual default."""
    return {"value_dim": value_dim, "scale": 0.85 * spec.D**-0.5} if spec.value_dim == 0 else {}


class Case(NamedTuple):
    spec: Spec
    heads: int
    tokens: int | tuple | list  # `make_batch`'s T, or `make_selection`'s shape
    options: str = ""
    dtype: np.dtype = BF16
    value_dim: int = 512

    def __str__(self):
        return "-".join([str(self.spec), f"{self.heads}x{self.dtype}", *self.options.split()])

    def keywords(self, rng, **choices):
        choices |= {
            "sinks": rng.normal(2, 2, self.heads).astype(F32),
            "soft_cap": 1.5,
            "batch_invariant": True,
            "layer": (self.spec.L or 1) - 1,
        }
        chosen = {name: choices[name] for name in self.options.split()}
        return mla(self.spec, self.value_dim) | chosen


def in_turn(cases, names=KERNELS):
    """One kernel for each case, as each pair is one more program to compile and to sanitize."""
    return list(zip(itertools.cycle(names), cases))


def on_any_kernel(cases):
    """`in_turn` for cases that the generic kernel may have to serve."""
    return [pytest.param(*x, marks=[_SLOW] * (x[1].spec.D > 256)) for x in in_turn(cases)]


def with_any_scales(rng, twin):
    """Gives `DSV32_656` scales that are not powers of two, as other engines write them."""
    scales = twin.codes[0][..., 512:528].view(F32)
    written = np.isfinite(scales)
    scales[written] *= rng.uniform(0.5, 1, written.sum()).astype(F32)


@functools.cache
def jitted(kernel):
    def call(*arguments, **options):
        with kernels.starting_at(kernel):
            return sparse.attend(*arguments, **options)

    static = ("scale", "soft_cap", "value_dim", "return_lse", "batch_invariant")
    return jax.jit(call, static_argnames=static)


@dataclasses.dataclass
class Selection:
    """The arguments of `sparse.attend`."""

    query: np.ndarray
    twin: Twin
    slots: np.ndarray

    def arguments(self):
        return self.query, to_cache(self.twin), self.slots

    def expected(self, **options):
        return sparse_attend(self.query, self.twin, self.slots, **options)

    def run(self, kernel="latent", **options):
        return jitted(kernel)(*self.arguments(), **options)

    def check(self, kernel="latent", **options):
        """Compares the output and its lse with the reference, and returns both."""
        output, lse = self.run(kernel, return_lse=True, **options)
        expected, expected_lse = self.expected(return_lse=True, **options)
        assert (output.dtype, lse.dtype, lse.shape) == (self.query.dtype, F32, output.shape[:-1])
        assert_close(output, expected)
        np.testing.assert_allclose(lse, expected_lse, atol=1e-2, rtol=1e-3, equal_nan=False)
        return output, lse


def make_selection(rng, spec, shape=(6,), K=150, heads=16, dtype=BF16):
    """Only slots that some token lists are written, and never the first or the last.

    The tokens' lists are in turn: whole; valid only at the end; mixed with wild slots; valid only
    at the start; drawn from three slots; and not valid at all.
    """
    twin = unwritten(rng, spec, -(-(2 * K + 2) // spec.S))
    # The powers of two are slot 0 to a kernel that computes a row's address in 32 bits.
    wild = [-1, -2, twin.num_slots, 2**25, 2**28, 2**30, 2**31 - 1, -(2**31)]
    slots = np.zeros((*shape, K), np.int32)
    for row, token in enumerate(np.ndindex(*shape)):
        valid = 1 + rng.permutation(twin.num_slots - 2)[:K]
        slots[token] = [
            valid,
            np.where(np.arange(K) < K - 5, -1, valid),
            np.where(rng.random(K) < 0.4, rng.choice(wild, K), valid),
            np.where(np.arange(K) > K // 2, -1, valid),
            rng.choice(valid[:3], K),
            rng.choice(wild, K),
        ][row % 6]
    write_random(rng, twin, np.unique(slots[(slots >= 0) & (slots < twin.num_slots)]))
    return Selection(rng.standard_normal((*shape, heads, spec.D), F32).astype(dtype), twin, slots)
