"""Stores and loads in plain JAX, written to be as fast as XLA allows.

Every array is kept as a flat pool of its longest contiguous rows, so that a store is a scatter on
the leading axis, with unique indices. Codes, scales and bfloat16 tails get an array each, where a
packed page would interleave them. Per-block scales are simply overwritten.
"""

import math

import jax
import jax.numpy as jnp

from benchmarks.harness.workload import BLOCK, HEAD_DIM, HEADS, STATIC_AMAX, Recipe, Workload

Arrays = tuple[jax.Array, ...]

# The axes in front of a layout's contiguous rows: page, slot, head, and K or V.
_ROW_AXES = {
    "NHD": "ps",
    "HND": "phs",
    "HEAD_MAJOR": "hps",
    "INTERLEAVED": "pshk",
    "KV_FIRST": "kps",
    "BLOCK_FIRST": "pks",
    "PAGE_MAJOR": "pks",
}
# For K and V: how whole blocks `[n, S, H, D]` are split, and the order in which they are stored.
_X = 8
_PACKED_K = ((BLOCK, HEADS, HEAD_DIM // _X, _X), (0, 2, 3, 1, 4))
_BLOCK_ORDERS = {
    "X_PACKED": (_PACKED_K, ((BLOCK, HEADS, HEAD_DIM), (0, 2, 3, 1))),
    "X_PACKED_ASM": (_PACKED_K, ((BLOCK // _X, _X, HEADS, HEAD_DIM), (0, 3, 1, 4, 2))),
}


class PlainCache:
    """`allocate`, `store` and `load` for a workload, with a tuple of arrays as the cache."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._one_array = "k" in _ROW_AXES.get(workload.layout, "")

    def allocate(self) -> Arrays:
        workload = self._workload
        tokens = jax.ShapeDtypeStruct(workload.value_shapes[0], jnp.bfloat16)
        slots = workload.num_blocks * workload.spec.block_size
        shapes = []
        for part in jax.eval_shape(lambda x: self._encode(x, 0), tokens):
            rows = part.shape[0] * slots // tokens.shape[0] * (2 if self._one_array else 1)
            shapes.append(((rows, part.shape[1]), part.dtype))
        sides = 1 if self._one_array else len(workload.value_shapes)
        return jax.jit(lambda: tuple(jnp.zeros(*shape) for shape in shapes * sides))()

    def store(self, cache: Arrays, slots: jax.Array, *values: jax.Array) -> Arrays:
        arrays = list(cache)
        for side, tokens in enumerate(values):
            for i, part in zip(self._indices(cache, side), self._encode(tokens, side), strict=True):
                rows = self._rows(slots, side, len(part))
                arrays[i] = arrays[i].at[rows].set(part, unique_indices=True, mode="drop")
        return tuple(arrays)

    def load(self, cache: Arrays, slots: jax.Array) -> Arrays:
        pool_slots = self._workload.num_blocks * self._workload.spec.block_size
        values = []
        for side, shape in enumerate(self._workload.value_shapes):
            parts = []
            for i in self._indices(cache, side):
                count = len(slots) * len(cache[i]) // pool_slots // (2 if self._one_array else 1)
                parts.append(cache[i].at[self._rows(slots, side, count)].get(mode="clip"))
            values.append(self._decode(parts, side).reshape(shape))
        return tuple(values)

    def _indices(self, cache: Arrays, side: int) -> range:
        """Which arrays hold K (side 0) or V."""
        if self._one_array:
            return range(1)
        count = len(cache) // len(self._workload.value_shapes)
        return range(side * count, (side + 1) * count)

    def _rows(self, slots: jax.Array, side: int, count: int) -> jax.Array:
        """The `count` rows of an array that those slots address."""
        if count < len(slots):  # One row for each whole block.
            return slots[::BLOCK] // BLOCK
        if self._workload.layout == "NHD":
            return slots
        digits = {
            "p": (slots[:, None] // BLOCK, self._workload.num_blocks),
            "s": (slots[:, None] % BLOCK, BLOCK),
            "h": (jnp.arange(HEADS), HEADS),
            "k": (jnp.int32(side), 2),
        }
        rows = jnp.int32(0)
        for axis in _ROW_AXES[self._workload.layout]:
            digit, extent = digits[axis]
            rows = rows * extent + digit
        return rows.ravel()

    def _encode(self, tokens: jax.Array, side: int) -> list[jax.Array]:
        """`[T, H, D]` values as rows for each of that side's arrays."""
        layout = self._workload.layout
        if self._workload.recipe:
            return _quantize(self._workload.recipe, tokens)
        if layout in _BLOCK_ORDERS:
            split, order = _BLOCK_ORDERS[layout][side]
            return [tokens.reshape(-1, *split).transpose(order).reshape(-1, math.prod(split))]
        return [tokens.reshape(-1, HEAD_DIM * (1 if "h" in _ROW_AXES[layout] else HEADS))]

    def _decode(self, parts: list[jax.Array], side: int) -> jax.Array:
        if self._workload.recipe:
            return _dequantize(self._workload.recipe, *parts)
        if self._workload.layout in _BLOCK_ORDERS:
            split, order = _BLOCK_ORDERS[self._workload.layout][side]
            blocks = parts[0].reshape(-1, *(split[axis - 1] for axis in order[1:]))
            return blocks.transpose([order.index(axis) for axis in range(len(order))])
        return parts[0]


def _quantize(recipe: Recipe, tokens: jax.Array) -> list[jax.Array]:
    """Codes, then scales and the bfloat16 tail where the recipe has them."""
    coded = recipe.width - recipe.tail
    groups = _grouped(recipe, tokens[..., :coded].astype(jnp.float32))
    static = recipe.per in ("tensor", "head")
    amax = STATIC_AMAX if static else jnp.abs(groups).max((1, 3), keepdims=True)
    scales = jnp.maximum(amax, 1e-4) / recipe.qmax
    if recipe.scale == jnp.float8_e4m3fn:
        scales = scales.clip(2**-9, 448).astype(recipe.scale).astype(jnp.float32)
    elif recipe.packed:
        exponents = (scales.view(jnp.uint32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(jnp.float32)
    scaled = jnp.clip(groups * (1 / scales), -recipe.qmax, recipe.qmax)
    codes = (jnp.round(scaled) if recipe.code == jnp.int8 else scaled).astype(recipe.code)
    parts = [codes.reshape(len(tokens), -1).view(jnp.uint8)]
    if not static:
        kept = (
            exponents.astype(jnp.uint8)
            if recipe.scale == jnp.uint8
            else scales.astype(recipe.scale)
        )
        parts.append(kept.reshape(len(groups), -1))
    return [*parts, tokens[:, 0, coded:]] if recipe.tail else parts


def _dequantize(
    recipe: Recipe, codes: jax.Array, scales: jax.Array | None = None, tail: jax.Array | None = None
) -> jax.Array:
    groups = _grouped(recipe, codes.view(recipe.code).astype(jnp.float32))
    if scales is not None and scales.dtype == jnp.uint8:
        scales = (scales.astype(jnp.uint32) << 23).view(jnp.float32)
    factor = (
        STATIC_AMAX / recipe.qmax
        if scales is None
        else scales[:, None, :, None].astype(jnp.float32)
    )
    values = (groups * factor).astype(jnp.bfloat16).reshape(len(codes), -1)
    return values if tail is None else jnp.concatenate([values, tail], axis=1)


def _grouped(recipe: Recipe, tokens: jax.Array) -> jax.Array:
    """A view in which axes 1 and 3 span the values that share a scale."""
    span = BLOCK if recipe.per == "block" else 1
    return tokens.reshape(len(tokens) // span, span, -1, recipe.group)
