"""`attend`, and the checks of its arguments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv._attention import kernels, plan, ragged
from jaxkv._cache import arguments
from jaxkv._cache.arguments import MAX_INDEX, Indices, Layer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._cache.format import PLAIN_FLOATS, VALUES
from jaxkv._xla import checks
from jaxkv._xla.primitive import Operation
from jaxkv._xla.sharding import ByHead, replicated

# `vmap` can make one call of many only if every operand has a row for each sequence.
_attend_by_sequence, _attend = Operation(plan.attend, by_row=True), Operation(plan.attend)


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
        return_lse: Also returns the logarithm of each softmax's denominator, as float32
            `query.shape[:-1]`.
        batch_invariant: A token's result then has the same bytes in any batch and any chunk.

    Returns:
        `query.shape[:-1] + (value_dim,)` in the query's dtype, or `(output, lse)`. A token with
        nothing to attend to gets zeros.
    """
    spec = expect_cache("cache", cache).spec
    _check_cache(cache)
    query = _query(query, cache, flat=query_starts is not None)
    tables, lengths, starts = ragged.batch(block_tables, lengths, query_starts, len(query))
    if starts is None and len(tables) != len(query):
        raise ValueError(
            f"block_tables must be [{len(query)}, M], a row for each sequence of query, got shape "
            f"{tables.shape}; pad short rows with -1"
        )
    index = arguments.layer(layer, spec.num_layers)
    scale, scales = _scale(spec.head_dim**-0.5 if scale is None else scale)
    window, windows = _window(MAX_INDEX if window is None else window)
    mask_width, masks = (0, None) if mask is None else _mask(mask, query)
    sinks = None if sinks is None else _sinks(sinks, query)
    options = plan.Options(
        scale=scale,
        window=window,
        soft_cap=0.0 if soft_cap is None else _soft_cap(soft_cap),
        mask_width=mask_width,
        batch_invariant=_flag("batch_invariant", batch_invariant),
        return_lse=_flag("return_lse", return_lse),
        first_kernel=kernels.first_choice.get(),
    )
    if not (query.size and lengths.size):
        output = jnp.zeros_like(query, shape=(*query.shape[:-1], spec._widths[1]))
        lse = jnp.full_like(query, -jnp.inf, jnp.float32)[..., 0]
        return (output, lse) if return_lse else output
    checks.below(tables, name="block_tables", limit=cache.num_blocks)
    checks.below(lengths, name="lengths", limit=tables.shape[1] * spec.block_size + 1)
    checks.below(index, name="layer", limit=spec.num_layers)
    if not tables.size:
        tables = jnp.full_like(lengths, -1)[:, None]

    operands = plan.Operands(
        ByHead(query), tables, lengths, index, starts, masks, ByHead(sinks), scales, windows
    )
    call = _attend_by_sequence if starts is None and sinks is None else _attend
    output, lse = call(cache, operands, options=options)
    return (output, lse[..., 0]) if return_lse else output


def _check_cache(cache: Cache) -> None:
    spec = cache.spec
    if len(spec._widths) < 2:
        raise ValueError(
            "cache has no V, which attend needs; use jaxkv.load and your own attention"
        )
    if spec._plain and spec._dtype not in PLAIN_FLOATS:
        raise TypeError(
            f"cache must hold float32, bfloat16, float16, FP8 or a Scaled format, got "
            f"{spec._dtype}; use jaxkv.load and your own attention"
        )


def _query(given: Any, cache: Cache, flat: bool) -> jax.Array:
    query, heads, width = jnp.asarray(given), cache.spec.num_heads, cache.spec.head_dim
    if query.dtype not in VALUES:
        raise TypeError(f"query must be float32, bfloat16 or float16, got {query.dtype}; cast it")
    if query.ndim != 4 - flat or query.shape[-2] % heads or query.shape[-1] != width:
        fixes = {
            (3, False): "use query[:, None] for one token each, or pass query_starts",
            (4, True): "merge its first two axes, or leave out query_starts",
        }
        fix = fixes.get((query.ndim, flat), "check the cache's spec")
        raise ValueError(
            f"query must be [{'N' if flat else 'B, T'}, Hq, {width}] with Hq a multiple of the "
            f"cache's {heads} heads, got shape {query.shape}; {fix}"
        )
    return query


def _scale(value: Any) -> tuple[float, jax.Array | None]:
    """The static value, and the traced one that replaces it."""
    if not isinstance(value, jax.Array):
        return _number("scale", value), None
    if value.shape or jnp.iscomplexobj(value):
        raise TypeError(f"scale must be one real number, got {value.dtype}{list(value.shape)}")
    return 1.0, value.astype(jnp.float32)


def _window(value: Any) -> tuple[int, jax.Array | None]:
    """The static value, and the traced one that replaces it."""
    if not isinstance(value, jax.Array):
        is_integer = isinstance(value, int | np.integer)
        return arguments.count("window", min(int(value), MAX_INDEX) if is_integer else value), None
    if value.shape:
        raise TypeError(f"window must be one integer, got an array of shape {value.shape}")
    return MAX_INDEX, arguments.indices("window", value)


def _soft_cap(value: Any) -> float:
    if not (cap := _number("soft_cap", value)) >= 2**-126:
        raise ValueError(f"soft_cap must be positive, got {value}; pass None for no cap")
    return cap


def _sinks(given: ArrayLike, query: jax.Array) -> jax.Array:
    """As float32 `[Hq, 1]`."""
    sinks = jnp.asarray(given)
    if sinks.dtype == bool or jnp.iscomplexobj(sinks):
        raise TypeError(f"sinks must be floats, got {sinks.dtype}; cast them")
    if sinks.shape != query.shape[-2:-1]:
        raise ValueError(
            f"sinks must be [{query.shape[-2]}], one logit for each query head, got shape "
            f"{sinks.shape}; pass this layer's, flattened"
        )
    return sinks.astype(jnp.float32)[:, None]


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


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a Python number, got {value!r}; close over it, or mark it static"
        ) from None
    if not math.fabs(number) < 2**127:
        raise ValueError(f"{name} must be finite in float32, got {number}; None gives the default")
    return number


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python bool; close over it, or mark it static")
    return bool(value)
