"""`top_k` and `select`, and the checks of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv import formats
from jaxkv._cache import arguments
from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._cache.format import PLAIN_FLOATS, VALUES
from jaxkv._sparse import indexer_plan as plan
from jaxkv._tokens import batches
from jaxkv._xla import checks
from jaxkv._xla.primitive import Operation
from jaxkv._xla.sharding import replicated

_top_k = Operation(plan.top_k, by_row=True)
# `vmap` can make one call of many only if every operand has a row for each sequence.
_select_by_sequence, _select = Operation(plan.select, by_row=True), Operation(plan.select)

_PACKED = (formats.INDEX_FP8, formats.INDEX_MXFP8, formats.INDEX_FP4)


def top_k(scores: ArrayLike, k: int) -> jax.Array:
    """The positions of each row's k largest scores, in rising order of position, then -1.

    It is exact. Ties go to the lower position, 0 and -0 tie, and NaN and -inf are never chosen.

    Args:
        scores: Floats `[..., n]`. Mask an entry with -inf.
        k: A static count, which may exceed n.

    Returns:
        int32 `[..., k]`.
    """
    scores, k = jnp.asarray(scores), arguments.count("k", k, least=0)
    if not jnp.issubdtype(scores.dtype, jnp.floating):
        raise TypeError(f"scores must be floats, got {scores.dtype}; cast them")
    if not scores.ndim or scores.shape[-1] > arguments.MAX_INDEX:
        raise ValueError(f"scores must be [..., n] with n below 2**31, got shape {scores.shape}")
    scores = replicated(jax.lax.stop_gradient(scores))
    *rows, width = scores.shape
    if not (scores.size and k):
        return jnp.full_like(scores, -1, jnp.int32, shape=(*rows, k))
    if scores.dtype.itemsize < 2:
        scores = scores.astype(jnp.float32)
    return _top_k(scores.reshape(-1, width), k=k).reshape(*rows, k)


def select(
    query: jax.Array | np.ndarray,
    weights: ArrayLike,
    cache: Cache,
    block_tables: Indices,
    counts: Indices,
    k: int,
    *,
    layer: Layer | None = None,
    query_starts: Indices | None = None,
) -> jax.Array:
    """DeepSeek's indexer: for each query token, `top_k` of its sequence's entries by

        score[s] = sum(weights[h] * relu(query[h] @ key[s]) for h in range(Hi))

    Scores are float32, and a token's choice does not depend on the rest of the batch.

    Args:
        query: `[B, T, Hi, D]`, or `[N, Hi, D]` with `query_starts`, in bfloat16, float16, float32
            or float8_e4m3fn. It is not quantized further.
        weights: `query.shape[:-1]`, of either sign. Fold the query's own scales into them.
        cache: The keys: a `CacheSpec.latent` one, plain or in an `INDEX_*` format.
        block_tables: `[B, M]` block ids. Entries in a block outside the pool are never chosen.
        counts: `query.shape[:-2]`. A token chooses among that many of its sequence's first entries:
            its position + 1, or fewer in a compressed cache.
        k: A static count.
        query_starts: `[B + 1]`, as for `attend`. Rows after the last sequence's give -1.

    Returns:
        int32 `query.shape[:-2] + (k,)`: positions in rising order, then -1.
    """
    spec = expect_cache("cache", cache).spec
    _check_cache(cache)
    query = _query(query, spec.head_dim, flat=query_starts is not None)
    weights = _weights(weights, query)
    tables, starts = _batch(block_tables, query_starts, query)
    counts = arguments.indices("counts", counts)
    if counts.shape != query.shape[:-2]:
        raise ValueError(
            f"counts must be {list(query.shape[:-2])}, one for each query token, got shape "
            f"{counts.shape}; pass each token's position + 1"
        )
    k, index = arguments.count("k", k, least=0), arguments.layer(layer, spec.num_layers)
    if not (counts.size and tables.size and k):
        return jnp.full_like(replicated(counts), -1, shape=(*counts.shape, k))
    checks.below(tables, name="block_tables", limit=cache.num_blocks)
    checks.below(counts, name="counts", limit=tables.shape[1] * spec.block_size + 1)
    checks.below(index, name="layer", limit=spec.num_layers)

    # Positions have no derivative, so `grad` can pass through a model that selects.
    query, weights, cache = jax.lax.stop_gradient((query, weights, cache))
    operands = plan.Operands(query, weights, tables, counts, index, starts)
    call = _select_by_sequence if starts is None else _select
    return call(cache, operands, k=k, first_kernel=plan.first_choice.get())


def _check_cache(cache: Cache) -> None:
    spec = cache.spec
    if spec.value_dim != 0 or spec.num_heads != 1:
        raise ValueError(
            f"cache must hold the indexer's keys, with one head and no V, got {spec}; "
            "make it with CacheSpec.latent"
        )
    if not (spec._dtype in PLAIN_FLOATS if spec._plain else spec.format in _PACKED):
        raise TypeError(
            f"cache must hold float32, bfloat16, float16, FP8 or an INDEX_* format, got "
            f"{spec.format}; pass the indexer's own keys"
        )


def _query(given: Any, width: int, flat: bool) -> jax.Array:
    query = jnp.asarray(given)
    if query.dtype not in (*VALUES, jnp.float8_e4m3fn):
        raise TypeError(
            f"query must be float32, bfloat16, float16 or float8_e4m3fn, got {query.dtype}; cast it"
        )
    if query.ndim != 4 - flat or query.shape[-1] != width or not query.shape[-2]:
        fix = batches.query_fix(query.ndim, flat)
        raise ValueError(
            f"query must be [{'N' if flat else 'B, T'}, Hi, {width}] with at least one head, got "
            f"shape {query.shape}; {fix}"
        )
    return query


def _weights(given: ArrayLike, query: jax.Array) -> jax.Array:
    weights = jnp.asarray(given)
    if weights.dtype == bool or jnp.iscomplexobj(weights):
        raise TypeError(f"weights must be floats, got {weights.dtype}; cast them")
    if weights.shape != query.shape[:-1]:
        raise ValueError(
            f"weights must be {list(query.shape[:-1])}, one for each head of each query token, got "
            f"shape {weights.shape}; broadcast them"
        )
    return weights.astype(jnp.float32)


def _batch(
    block_tables: Indices, query_starts: Indices | None, query: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    tables = arguments.indices("block_tables", block_tables)
    if tables.ndim != 2 or (query_starts is None and len(tables) != len(query)):
        raise ValueError(
            f"block_tables must be [{len(query) if query_starts is None else 'B'}, M], a row for "
            f"each sequence, got shape {tables.shape}; pad short rows with -1"
        )
    if query_starts is None:
        return tables, None
    return tables, batches.query_starts(query_starts, len(tables), len(query))
