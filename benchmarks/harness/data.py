"""Sizes and random inputs."""

import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

T = TypeVar("T")

WORKING_SET = 512 << 20
"""Bytes that a timed program touches before it repeats an address: 10 times an H100's L2."""


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def size(full: T, *, tiny: T) -> T:
    """`full` on a GPU. On the CPU, where a run only checks the benchmarks' logic, `tiny`."""
    return full if on_gpu() else tiny


def rotation(nbytes: int) -> int:
    """How many sets of inputs keep calls that each touch `nbytes` out of L2.

    Six or more, so that the gap between two programs adds little to a call.
    """
    return size(max(math.ceil(WORKING_SET / nbytes), 6), tiny=2)


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shape: tuple[int, ...], dtype: DTypeLike = jnp.bfloat16, seed: int = 0) -> jax.Array:
    """Roughly standard normal values, made on the device.

    An integer hash, as `jax.random` takes longer to compile than most rows take to measure.
    """
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)) + jnp.uint32(seed) * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    total = (bits >> 22) + ((bits >> 12) & 1023) + ((bits >> 2) & 1023)
    return ((total.astype(jnp.float32) - 1534.5) / 512).astype(dtype).reshape(shape)


def id_sets(limit: int, count: int, sets: int, *, seed: int = 0) -> list[np.ndarray]:
    """`sets` int32 arrays of `count` random ids below `limit`, with no id twice among them all."""
    ids = np.random.default_rng(seed).choice(limit, (sets, count), replace=False)
    return list(ids.astype(np.int32))


def block_slots(blocks: np.ndarray, block_size: int) -> np.ndarray:
    """Every slot of those blocks, in order."""
    return (blocks[:, None] * block_size + np.arange(block_size, dtype=np.int32)).ravel()


@jax.jit
def relative_error(actual: ArrayLike, expected: ArrayLike) -> jax.Array:
    """The norm of the difference over the norm of `expected`; 0 only if they are equal."""
    actual, expected = (jnp.ravel(x).astype(jnp.float32) for x in (actual, expected))
    return jnp.sqrt(jnp.sum(jnp.square(actual - expected)) / jnp.sum(jnp.square(expected)))


@jax.jit
def worst_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """The largest `relative_error` along the leading axis, which shows one wrong token of many."""
    return jax.vmap(relative_error)(actual, expected).max()
