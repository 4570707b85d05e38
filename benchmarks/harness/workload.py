"""The stores and loads that are timed: formats, shapes and inputs."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkv
from benchmarks.harness.data import block_slots, id_sets, normal, rotation, size
from jaxkv import formats

HEADS, HEAD_DIM, BLOCK = 8, 128, 16
PAGE = 64
"""Tokens in a page of a packed format."""

STATIC_AMAX = 3.0
"""The largest magnitude that `normal` gives, from which static scales follow."""


class Recipe(NamedTuple):
    """A quantized format, as plain JAX would describe it."""

    code: DTypeLike
    qmax: float
    per: Literal["tensor", "head", "token", "block"]
    width: int = HEAD_DIM  # Values in a row.
    group: int = HEAD_DIM  # Values of a row that share a scale.
    tail: int = 0  # Values at the end of a row that stay bfloat16.
    scale: DTypeLike = jnp.float32
    packed: bool = False  # One head, no V, and power-of-two scales unless they are e4m3.


_E4M3 = functools.partial(Recipe, jnp.float8_e4m3fn, 448)
_INT8 = functools.partial(Recipe, jnp.int8, 127)
_FP4 = functools.partial(Recipe, jnp.float4_e2m1fn, 6, "token")

RECIPES = {
    "FP8 static": _E4M3("tensor"),
    "FP8 per token": _E4M3("token"),
    "FP8 per block": _E4M3("block"),
    "INT8 static": _INT8("head"),
    "INT8 per token": _INT8("token"),
    "INT8 per block": _INT8("block"),
    "NVFP4": _FP4(group=16, scale=jnp.float8_e4m3fn),
    "DSV41_528": _E4M3("token", 512, 32, 0, jnp.uint8, packed=True),
    "DSV41_288": _FP4(512, 16, 0, jnp.float8_e4m3fn, packed=True),
    "DSV4_584": _E4M3("token", 512, 64, 64, jnp.uint8, packed=True),
    "DSV4_528": _E4M3("token", 512, 32, 0, jnp.uint8, packed=True),
    "DSV32_656": _E4M3("token", 576, 128, 64, packed=True),
    "INDEX_FP8": _E4M3("token", packed=True),
    "INDEX_MXFP8": _E4M3("token", group=32, scale=jnp.uint8, packed=True),
    "INDEX_FP4": _FP4(group=32, scale=jnp.uint8, packed=True),
}
_PACKED_TOKEN_BYTES = {
    "DSV41_528": 528,
    "DSV41_288": 288,
    "DSV4_584": 584,
    "DSV4_528": 528,
    "DSV32_656": 656,
    "INDEX_FP8": 132,
    "INDEX_MXFP8": 132,
    "INDEX_FP4": 68,
}


def kv_spec(layout: str = "NHD", **options: Any) -> jaxkv.CacheSpec:
    """K and V of 8 heads of 128 in blocks of 16 tokens: Llama-3-8B's shape."""
    return jaxkv.CacheSpec(
        block_size=BLOCK,
        num_heads=HEADS,
        head_dim=HEAD_DIM,
        layout=getattr(jaxkv.layouts, layout),
        **options,
    )


@dataclass(frozen=True)
class Workload:
    """Calls that each write or read `tokens` bfloat16 tokens, at slots that no other call uses.

    Attributes:
        format: "bfloat16", or a name in `RECIPES`.
        layout: A name in `jaxkv.layouts`.
        whole_blocks: Random blocks with their tokens in order, in place of random slots.
        sets: How many calls' inputs are rotated; by default, enough to leave L2.
        pool_factor: The pool's size as a multiple of what all the calls touch.
        layered: Each call has an equal part of the pool, its layer, and the same slots in it.
    """

    format: str = "bfloat16"
    layout: str = "NHD"
    tokens: int = 65536
    whole_blocks: bool = False
    sets: int | None = None
    pool_factor: int = 2
    layered: bool = False

    @property
    def recipe(self) -> Recipe | None:
        return RECIPES.get(self.format)

    @property
    def packed(self) -> bool:
        return self.recipe is not None and self.recipe.packed

    @property
    def layer(self) -> int | None:
        return 0 if self.layout == "PAGE_MAJOR" else None

    @functools.cached_property
    def spec(self) -> jaxkv.CacheSpec:
        if self.packed:
            return jaxkv.CacheSpec.latent(block_size=PAGE, format=getattr(formats, self.format))
        stored = getattr(formats, self.format, jnp.bfloat16)
        if self.recipe and self.format not in formats.__all__:
            stored = formats.Scaled(self.recipe.code, self.recipe.per)
        return kv_spec(self.layout, format=stored, num_layers=None if self.layer is None else 1)

    @property
    def value_shapes(self) -> list[tuple[int, int, int]]:
        """Of K and, where there is one, V."""
        tokens = size(self.tokens, tiny=min(self.tokens, 64))
        if self.recipe and self.packed:
            return [(tokens, 1, self.recipe.width)]
        return [(tokens, HEADS, HEAD_DIM)] * 2

    @property
    def nbytes(self) -> int:
        """Bytes read plus bytes written by one call, indices aside."""
        stored = _PACKED_TOKEN_BYTES.get(self.format, self.spec.bytes_per_block / BLOCK)
        values = sum(2 * int(np.prod(shape)) for shape in self.value_shapes)
        return values + round(self.value_shapes[0][0] * stored)

    @property
    def num_sets(self) -> int:
        return size(self.sets or rotation(self.nbytes), tiny=2)

    @property
    def num_blocks(self) -> int:
        slots = self.pool_factor * self.num_sets * self.value_shapes[0][0]
        return -(-slots // self.spec.block_size)

    @functools.cached_property
    def slot_sets(self) -> list[np.ndarray]:
        tokens, block = self.value_shapes[0][0], self.spec.block_size
        if self.layered:
            layer_slots = self.num_blocks // self.num_sets * block
            [slots] = id_sets(layer_slots, tokens, 1)
            return [slots + layer * layer_slots for layer in range(self.num_sets)]
        if not self.whole_blocks:
            return id_sets(self.num_blocks * block, tokens, self.num_sets)
        block_sets = id_sets(self.num_blocks, tokens // block, self.num_sets)
        return [block_slots(blocks, block) for blocks in block_sets]

    def inputs(self) -> list[tuple[Any, ...]]:
        """For each call, `(slots, key, value)` or `(slots, key)`."""
        shapes = list(enumerate(self.value_shapes))
        return [
            (slots, *(normal(shape, seed=2 * call + side) for side, shape in shapes))
            for call, slots in enumerate(self.slot_sets)
        ]

    def allocate(self) -> jaxkv.Cache:
        scales = None
        if self.recipe and self.recipe.per in ("tensor", "head"):
            scales = (STATIC_AMAX / self.recipe.qmax,) * 2
        return jaxkv.allocate(self.spec, self.num_blocks, scales=scales)

    @property
    def tolerance(self) -> float:
        """The largest relative error that rounding alone gives a token."""
        if self.recipe is None:
            return 0.0
        return 0.25 if self.recipe.code == jnp.float4_e2m1fn else 0.06
