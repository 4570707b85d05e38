"""The sweep's shapes: Llama-3-8B's, with one property changed, in bfloat16 and in FP8."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness.data import size
from benchmarks.harness.workload import Workload, kv_spec
from jaxkv import formats, layouts

TOKENS = 65536


@dataclasses.dataclass(frozen=True)
class Shape:
    """A cache, and a batch of sequences that hold `TOKENS` between them.

    Attributes:
        uneven: Lengths are drawn from a log-normal distribution, and end within a block.
        padded: There are as many rows and tokens of padding, and tables are twice as wide.
        scattered: Stores and loads take the tokens in random order, not block by block.
    """

    spec: jaxkv.CacheSpec = dataclasses.field(default_factory=kv_spec)
    query_heads: int = 32
    query_dtype: Any = jnp.bfloat16
    sequences: int = 32
    uneven: bool = False
    padded: bool = False
    scattered: bool = False

    def with_spec(self, **changes: Any) -> "Shape":
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, **changes))

    @property
    def widths(self) -> tuple[int, ...]:
        """Of K and, where there is one, V."""
        key, value = self.spec.head_dim, self.spec.value_dim
        return (key,) if value == 0 else (key, value or key)

    @property
    def lengths(self) -> np.ndarray:
        """Of the sequences that are not padding."""
        count, tokens = size((self.sequences, TOKENS), tiny=(min(self.sequences, 2), 64))
        shares = np.random.default_rng(0).lognormal(sigma=float(self.uneven), size=count)
        return np.ceil(tokens * shares / shares.sum()).astype(np.int32)


def every_shape() -> dict[str, Shape]:
    return dict(_shapes())


def shapes() -> dict[str, Shape]:
    """By name. On the CPU, enough of them to check the logic."""
    every = every_shape()
    few = ("FP8 per token, a padded batch", "bfloat16, scattered tokens", "DSV32_656, 16 heads")
    return size(every, tiny={name: every[name] for name in few})


def _shapes() -> Iterator[tuple[str, Shape]]:
    for format in ("bfloat16", "FP8 per token"):
        yield format, _in_format(format)
        for change, shape in _changes(_in_format(format)):
            yield f"{format}, {change}", shape
    for format in ("FP8 static", "FP8 per block", "INT8 per token", "NVFP4"):
        shape = _in_format(format)
        yield format, shape
        yield f"{format}, blocks of 256", shape.with_spec(block_size=256)
        yield f"{format}, HND", shape.with_spec(layout=layouts.HND)
    yield "float16", Shape(kv_spec(format=jnp.float16), query_dtype=jnp.float16)
    yield "bfloat16, a float32 query", Shape(query_dtype=jnp.float32)
    for name, stored in (("Latent bfloat16", jnp.bfloat16), ("DSV32_656", formats.DSV32_656)):
        spec = jaxkv.CacheSpec.latent(block_size=64, format=stored, width=576)
        yield f"{name}, 16 heads", Shape(spec, query_heads=16)


def _in_format(name: str) -> Shape:
    return Shape(Workload(name).spec)


def _changes(shape: Shape) -> Iterator[tuple[str, Shape]]:
    for width in (64, 72, 80, 96, 256, 512):
        yield f"heads of {width}", shape.with_spec(head_dim=width)
    yield "K of 192 and V of 128", shape.with_spec(head_dim=192, value_dim=128)
    for query_heads, heads in ((4, 1), (16, 1), (28, 4), (64, 8), (16, 16)):
        changed = dataclasses.replace(shape.with_spec(num_heads=heads), query_heads=query_heads)
        yield f"{query_heads} query and {heads} KV heads", changed
    for block_size in (1, 256):
        yield f"blocks of {block_size}", shape.with_spec(block_size=block_size)
    # KV_FIRST, BLOCK_FIRST and PAGE_MAJOR order a block as NHD does.
    for name in ("HND", "HEAD_MAJOR", "INTERLEAVED", "HND_INTERLEAVED", "X_PACKED", "X_PACKED_ASM"):
        yield name, shape.with_spec(layout=getattr(layouts, name))
    yield "1 sequence", dataclasses.replace(shape, sequences=1)
    yield "512 sequences", dataclasses.replace(shape, sequences=512)
    yield "uneven lengths", dataclasses.replace(shape, uneven=True)
    yield "a padded batch", dataclasses.replace(shape, uneven=True, padded=True)
    yield "scattered tokens", dataclasses.replace(shape, scattered=True)
