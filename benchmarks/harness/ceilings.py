"""What the hardware can do: large copies and matrix products, and a trivial kernel."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import native
from benchmarks.harness.data import normal, relative_error, size
from benchmarks.harness.results import Result, Row
from benchmarks.harness.timing import SMALL_CALLS, time_reads, time_updates


def memory_seconds(nbytes: int) -> float:
    """The least time to read plus write that many bytes of device memory."""
    return _scaled(device_copy(), nbytes)


def link_seconds(nbytes: int, *, to_host: bool) -> float | None:
    """The least time to move that many bytes over the host link, measured now, as it drifts."""
    return _scaled(link_copy(to_host), nbytes) if native.available() else None


def matrix_seconds(operations: int) -> float:
    """The least time for that many bfloat16 multiplications and additions on the tensor cores."""
    return matrix_product().seconds * operations / (2 * _matrix_size() ** 3)


def launch_seconds() -> float | None:
    """The least time that an FFI call takes in a CUDA graph, also measured now."""
    return trivial_kernel().seconds if native.available() else None


@functools.cache
def device_copy() -> Result:
    """The fastest of an elementwise XLA kernel, `cudaMemcpyAsync` and a copy kernel, over 1 GiB."""
    source = normal((size(1 << 28, tiny=1 << 10),), jnp.float32)
    seconds, [target] = time_reads(jnp.negative, [(source,)])
    correct = bool(jnp.array_equal(target, -source))
    for copy in (native.copy, native.stream) if native.available() else ():
        copy_seconds, target = time_updates(copy, jnp.zeros_like(source), [(source,)], calls=6)
        seconds = min(seconds, copy_seconds)
        correct &= bool(jnp.array_equal(target, source))
    return Result(seconds, correct, 2 * source.nbytes)


@functools.cache
def matrix_product() -> Result:
    """XLA's product of two random bfloat16 matrices. Zeros draw less power, and run faster."""
    a, b = (normal((_matrix_size(),) * 2, seed=seed) for seed in (0, 1))
    seconds, [product] = time_reads(jnp.matmul, [(a, b)])
    expected = (a[0, :, None].astype(jnp.float32) * b).sum(0)
    return Result(seconds, bool(relative_error(product[0], expected) < 0.01))


def _matrix_size() -> int:
    return size(8192, tiny=32)


def link_copy(to_host: bool) -> Result:
    """One `cudaMemcpyAsync` of 128 MiB between device and pinned host memory."""
    device = normal((1 << 25,), jnp.float32)
    pinned = device.sharding.with_memory_kind("pinned_host")
    host = jax.device_put(normal(device.shape, jnp.float32, 1), pinned)
    source, target = (device, host) if to_host else (host, device)
    seconds, target = time_updates(native.copy, target, [(source,)])
    return Result(seconds, np.array_equal(target, source), source.nbytes)


def trivial_kernel() -> Result:
    """A chain of one-thread kernels, as long as the small stores' chain."""
    seconds, buffer = time_updates(
        native.touch, jnp.zeros(256, jnp.uint32), [()], calls=SMALL_CALLS
    )
    return Result(seconds, np.asarray(buffer)[0] == 1)


def _scaled(result: Result, nbytes: int) -> float:
    assert result.nbytes
    return result.seconds * nbytes / result.nbytes


def run() -> Iterator[Row]:
    yield Row("Device copy, 1 GiB", device_copy)
    yield Row("Product of two bfloat16 matrices, 8,192 square", matrix_product)
    if native.available():
        yield Row("cudaMemcpyAsync to the host, 128 MiB", functools.partial(link_copy, True))
        yield Row("cudaMemcpyAsync from the host, 128 MiB", functools.partial(link_copy, False))
        yield Row("Trivial FFI kernel", trivial_kernel)
