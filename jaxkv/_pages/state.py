"""`Pages`, and the checks of the arguments that come with one."""

import dataclasses
import json
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._cache import arguments
from jaxkv._cache.arguments import MAX_INDEX, Indices
from jaxkv._xla.sharding import replicated

Tokens = TypeVar("Tokens", int, jax.Array)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pages:
    """Which of P blocks each of B sequences holds. Make one with `create`.

    Attributes:
        tables: int32 `[B, M]`: each row's blocks, with -1 where it has none.
        lengths: int32 `[B]`: the tokens that each row has room for, dropped ones included.
        holders: int32 `[P]`: how many table entries name each block.
        block_size: Tokens in a block. It is static.
    """

    tables: jax.Array
    lengths: jax.Array
    holders: jax.Array
    block_size: int = dataclasses.field(metadata={"static": True})

    @property
    def num_free(self) -> jax.Array:
        """Blocks that no row holds, as an int32 scalar."""
        return jnp.sum(self.holders == 0, axis=-1, dtype=jnp.int32)


jax.export.register_pytree_node_serialization(
    Pages,
    serialized_name="jaxkv.Pages",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
    from_children=lambda static, children: Pages(*children, *static),
)


def create(num_blocks: int, block_size: int, num_sequences: int, max_length: int) -> Pages:
    """Empty rows over a pool whose blocks are all free, on the default device or the current mesh.

    Args:
        max_length: The most tokens in a row. It is rounded up to whole blocks.
    """
    num_blocks = arguments.count("num_blocks", num_blocks)
    block_size = arguments.count("block_size", block_size)
    rows = arguments.count("num_sequences", num_sequences)
    width = blocks_for(arguments.count("max_length", max_length), block_size)
    _check_size(num_blocks, block_size, rows, width)
    tables = jnp.full((rows, width), -1, jnp.int32)
    pages = Pages(tables, jnp.zeros(rows, jnp.int32), jnp.zeros(num_blocks, jnp.int32), block_size)
    if isinstance(tables, jax.core.Tracer):
        return pages
    # Committed, as a cache is and so a step's result: the step would otherwise compile twice.
    return jax.tree.map(lambda array: jax.device_put(array, array.sharding), pages)


def blocks_for(tokens: Tokens, block_size: int) -> Tokens:
    """Rounds up without a sum, which could overflow int32."""
    return -(-tokens // block_size)


def iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def expect_pages(pages: Any) -> Pages:
    """With whole JAX arrays whose types and shapes agree."""
    if not isinstance(pages, Pages):
        raise TypeError(
            f"pages must be a Pages, got {type(pages).__name__}; make one with jaxkv.pages.create"
        )
    for name in ("tables", "lengths", "holders"):
        array = getattr(pages, name)
        if (dtype := getattr(array, "dtype", type(array).__name__)) != np.int32:
            raise TypeError(
                f"pages.{name} must be an array of int32, got {dtype}; use "
                "jnp.asarray(..., jnp.int32)"
            )
    tables, lengths, holders = (x.shape for x in (pages.tables, pages.lengths, pages.holders))
    if len(tables) != 2 or lengths != tables[:1] or len(holders) != 1 or 0 in tables + holders:
        raise ValueError(
            f"pages must have tables [B, M], lengths [B] and holders [P], none of them empty, got "
            f"{tables}, {lengths} and {holders}; use jax.vmap for a batch of them"
        )
    _check_size(holders[0], arguments.count("pages.block_size", pages.block_size), *tables)
    return jax.tree.map(lambda array: replicated(jnp.asarray(array)), pages)


def per_row(pages: Pages, name: str, values: Indices) -> jax.Array:
    """As int32 `[B]`."""
    array, rows = arguments.indices(name, values), len(pages.lengths)
    if array.shape != (rows,):
        raise ValueError(
            f"{name} must be [{rows}], one for each row of pages, got shape {array.shape}; give "
            "-1 to the rows that are to stay as they are"
        )
    return replicated(array)


def _check_size(num_blocks: int, block_size: int, rows: int, width: int) -> None:
    """Slots, positions and sums of blocks over all rows must fit int32."""
    for what, count, size, fix in (
        ("the pool's slots", num_blocks, block_size, "num_blocks"),
        ("a row's tokens", width, block_size, "max_length"),
        ("the tables' entries", rows, width, "num_sequences or max_length"),
    ):
        if count * size > MAX_INDEX:
            raise ValueError(f"{what} must be fewer than 2**31, got {count} x {size}; lower {fix}")
