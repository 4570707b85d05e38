"""Builds native.cu on first use and calls its handlers. Run as a module, it only builds."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import jax

from benchmarks.harness.data import on_gpu

_SOURCE = Path(__file__).with_suffix(".cu")


def build() -> Path | None:
    """The compiled library, kept in `$JAXKV_BENCH_CACHE`; None if it needs a missing nvcc."""
    cache = Path(os.environ.get("JAXKV_BENCH_CACHE", "~/.cache/jaxkv-benchmarks")).expanduser()
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]
    library = cache / f"native-jax{jax.__version__}-{digest}.so"
    if library.exists():
        return library
    if not shutil.which("nvcc"):
        warnings.warn(
            "no nvcc on the PATH: the link and launch ceilings are left out", stacklevel=1
        )
        return None
    cache.mkdir(parents=True, exist_ok=True)
    unfinished = library.with_suffix(f".{os.getpid()}")
    flags = ["-std=c++17", "-O2", "-w", "-shared", "-Xcompiler=-fPIC", "-arch=sm_80"]
    subprocess.run(
        ["nvcc", *flags, f"-I{jax.ffi.include_dir()}", _SOURCE, "-o", unfinished], check=True
    )
    return unfinished.rename(library)


@functools.cache
def available() -> bool:
    """Registers the handlers, if this machine can run them."""
    path = build() if on_gpu() else None
    if path is None:
        return False
    library = ctypes.CDLL(str(path))
    for name in ("benchmark_touch", "benchmark_copy", "benchmark_stream"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="CUDA")
    return True


def touch(buffer: jax.Array) -> jax.Array:
    """A kernel of one thread that sets the buffer's first 32-bit word to 1."""
    return _update("benchmark_touch", buffer)


def copy(target: jax.Array, source: jax.Array) -> jax.Array:
    """One `cudaMemcpyAsync` over the whole of `target`."""
    return _update("benchmark_copy", target, source)


def stream(target: jax.Array, source: jax.Array) -> jax.Array:
    """A kernel in which each thread copies 16 bytes."""
    return _update("benchmark_stream", target, source)


def _update(name: str, buffer: jax.Array, *others: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call(name, jax.typeof(buffer), input_output_aliases={0: 0})(buffer, *others)


if __name__ == "__main__":
    print(build())
