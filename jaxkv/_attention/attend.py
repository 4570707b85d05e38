"""`attend`, and the checks of its arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv._attention import plan, ragged, shared
from jaxkv._cache import arguments
from jaxkv._cache.arguments import MAX_INDEX, Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._tokens import batches
from jaxkv._xla import checks
from jaxkv._xla.sharding import replicated


def attend(
    query: jax.Array | np.ndarray,
    cache: Cache,
    block_tables: Indices,
    lengths: Indices,
    *,
    layer: Layer | None = None,
    scale: float | jax.Array | None = None,
    window: int | jax.Array | None = None,
    soft_cap: float | None = None,
    query_starts: Indices | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    value_dim: int | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Causal attention of each sequence's last tokens, which are already stored.

        rows, positions, slots = jaxkv.ragged_tokens(tables, lengths, starts, block_size, len(q))
        cache = jaxkv.store(cache, slots, k, v, layer=layer)
        output = jaxkv.attend(q, cache, tables, lengths, query_starts=starts, layer=layer)

    Args:
        query: `[B, T, Hq, D]`, or `[N, Hq, D]` with `query_starts`. Hq is a multiple of the
            cache's heads.
        block_tables: `[B, M]` block ids. Tokens in a block outside the pool are masked.
        lengths: `[B]`, counting the query tokens.
        scale: Multiplies the logits; by default `D ** -0.5`. It may be traced.
        window: Each token sees only its last `window` tokens, itself included. It may be traced.
        soft_cap: Logits become `soft_cap * tanh(logits / soft_cap)`.
        query_starts: `[B + 1]`, from 0 and never decreasing. Sequence b has the query's rows from
            `query_starts[b]` up to `query_starts[b + 1]`. Later rows are padding, and give zeros.
        sinks: `[Hq]`: one more logit in each head's softmax, with no value.
        mask: Booleans `query.shape[:-2] + (W,)`, W up to 128. Column j says whether a token sees
            its sequence's j-th query token, in place of the causal rule.
        value_dim: For a cache without V, as in MLA: V is the first `value_dim` values of each
            row. Such a cache needs it, and `scale` too.
        return_lse: Also returns the logarithm of each softmax's denominator, as float32
            `query.shape[:-1]`.
        batch_invariant: A token's result then has the same bytes in any batch and any chunk.

    Returns:
        `query.shape[:-1] + (value_dim,)` in the query's dtype, or `(output, lse)`. A token with
        nothing to attend to gets zeros.
    """
    spec = expect_cache("cache", cache).spec
    query = _query(query, cache, flat=query_starts is not None)
    tables, lengths, starts = ragged.batch(block_tables, lengths, query_starts, len(query))
    if starts is None and len(tables) != len(query):
        raise ValueError(
            f"block_tables must be [{len(query)}, M], a row for each sequence of query, got shape "
            f"{tables.shape}; pad short rows with -1"
        )
    checks.below(tables, name="block_tables", limit=cache.num_blocks)
    checks.below(lengths, name="lengths", limit=tables.shape[1] * spec.block_size + 1)
    return shared.run(
        query,
        cache,
        tables,
        layer=layer,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        value_dim=value_dim,
        return_lse=return_lse,
        batch_invariant=batch_invariant,
        lengths=lengths,
        starts=starts,
        window=_window(MAX_INDEX if window is None else window),
        mask=(0, None) if mask is None else _mask(mask, query),
    )


def _query(given: Any, cache: Cache, flat: bool) -> jax.Array:
    query, heads, width = shared.as_query(given), cache.spec.num_heads, cache.spec.head_dim
    if query.ndim != 4 - flat or query.shape[-2] % heads or query.shape[-1] != width:
        fix = batches.query_fix(query.ndim, flat)
        raise ValueError(
            f"query must be [{'N' if flat else 'B, T'}, Hq, {width}] with Hq a multiple of the "
            f"cache's {heads} heads, got shape {query.shape}; {fix}"
        )
    return query


def _window(value: Any) -> tuple[int, jax.Array | None]:
    """The static value, and the traced one that replaces it."""
    if not isinstance(value, jax.Array):
        is_integer = isinstance(value, int | np.integer)
        return arguments.count("window", min(int(value), MAX_INDEX) if is_integer else value), None
    if value.shape:
        raise TypeError(f"window must be one integer, got an array of shape {value.shape}")
    return MAX_INDEX, arguments.indices("window", value)


def _mask(given: ArrayLike, query: jax.Array) -> tuple[int, jax.Array]:
    """Its width, and its rows as the bits of four words."""
    mask, flat = jnp.asarray(given), query.ndim == 3
    if mask.dtype != bool:
        raise TypeError(f"mask must be booleans, true where a token sees, got {mask.dtype}")
    if mask.shape[:-1] != query.shape[:-2] or not (flat or mask.shape[-1] == query.shape[1]):
        shape = f"{len(query)}, W" if flat else f"{len(query)}, {query.shape[1]}, {query.shape[1]}"
        raise ValueError(
            f"mask must be [{shape}], with a column for each query token of a sequence, got shape "
            f"{mask.shape}; leave out the earlier tokens, which are always visible"
        )
    if (width := mask.shape[-1]) > plan.MAX_MASK_WIDTH:
        raise ValueError(f"mask may have {plan.MAX_MASK_WIDTH} columns, got {width}; use fewer")
    padding = [(0, 0)] * (mask.ndim - 1) + [(0, plan.MAX_MASK_WIDTH - width)]
    words = jnp.pad(replicated(mask), padding).reshape(*mask.shape[:-1], 4, 32)
    bits = jnp.broadcast_to(1 << np.arange(32, dtype=np.uint32), words.shape)
    return width, jnp.where(words, bits, 0).sum(-1, dtype=jnp.uint32)
