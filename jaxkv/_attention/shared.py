"""What `attend` and `sparse.attend` share: their common keywords, and the call itself."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv._attention import kernels, plan
from jaxkv._cache import arguments
from jaxkv._cache.arguments import MAX_INDEX, Layer
from jaxkv._cache.cache import Cache
from jaxkv._cache.format import PLAIN_FLOATS, VALUES
from jaxkv._xla import checks
from jaxkv._xla.primitive import Operation
from jaxkv._xla.sharding import ByHead

# `vmap` can make one call of many only if every operand has a row for each sequence.
_attend_by_sequence, _attend = Operation(plan.attend, by_row=True), Operation(plan.attend)


def as_query(given: ArrayLike) -> jax.Array:
    query = jnp.asarray(given)
    if query.dtype not in VALUES:
        raise TypeError(f"query must be float32, bfloat16 or float16, got {query.dtype}; cast it")
    return query


def run(
    query: jax.Array,
    cache: Cache,
    tables: jax.Array,
    *,
    layer: Layer | None,
    scale: Any,
    soft_cap: Any,
    sinks: ArrayLike | None,
    value_dim: Any,
    return_lse: Any,
    batch_invariant: Any,
    lengths: jax.Array | None = None,
    starts: jax.Array | None = None,
    window: tuple[int, jax.Array | None] = (MAX_INDEX, None),
    mask: tuple[int, jax.Array | None] = (0, None),
) -> Any:
    """Checks the common keywords, and attends. Without `lengths`, the tables list slots."""
    spec = cache.spec
    value_dim = _value_dim(cache, value_dim, scale)
    index = arguments.layer(layer, spec.num_layers)
    scale, scales = _scale(spec.head_dim**-0.5 if scale is None else scale)
    sinks = None if sinks is None else _sinks(sinks, query)
    options = plan.Options(
        scale=scale,
        window=window[0],
        soft_cap=0.0 if soft_cap is None else _soft_cap(soft_cap),
        mask_width=mask[0],
        value_dim=value_dim,
        batch_invariant=_flag("batch_invariant", batch_invariant),
        return_lse=_flag("return_lse", return_lse),
        first_kernel=kernels.first_choice.get(),
    )
    if not (query.size and len(tables)):
        output = jnp.zeros_like(query, shape=(*query.shape[:-1], value_dim))
        lse = jnp.full_like(query, -jnp.inf, jnp.float32)[..., 0]
        return (output, lse) if return_lse else output
    checks.below(index, name="layer", limit=spec.num_layers)
    if not tables.size:
        tables = jnp.full_like(tables, -1, shape=(len(tables), 1))

    operands = plan.Operands(
        query=ByHead(query, leads=True),
        tables=tables,
        lengths=lengths,
        layers=index,
        starts=starts,
        masks=mask[1],
        sinks=ByHead(sinks),
        scales=scales,
        windows=window[1],
    )
    call = _attend_by_sequence if starts is None and sinks is None else _attend
    output, lse = call(cache, operands, options=options)
    return (output, lse[..., 0]) if return_lse else output


def _value_dim(cache: Cache, given: Any, scale: Any) -> int:
    """V's width, if attention can read this cache."""
    spec = cache.spec
    if spec._plain and spec._dtype not in PLAIN_FLOATS:
        raise TypeError(
            f"cache must hold float32, bfloat16, float16, FP8 or a quantized format, got "
            f"{spec._dtype}; use jaxkv.load and your own attention"
        )
    if len(spec._widths) == 2:
        if given is not None:
            raise ValueError(
                f"value_dim is for a cache without V, but this one has a V of {spec._widths[1]}; "
                "leave it out"
            )
        return spec._widths[1]
    if given is None:
        raise ValueError(
            "cache has no V, so value_dim must say how many of each row's first values are V; "
            "pass 512 for DeepSeek's models"
        )
    if (width := arguments.count("value_dim", given)) > spec.head_dim:
        raise ValueError(f"value_dim must be at most the rows' {spec.head_dim} values, got {width}")
    if scale is None:
        raise ValueError(
            "scale is required for a cache without V, as it does not follow from the rows' width; "
            "pass the model's softmax scale"
        )
    return width


def _scale(value: Any) -> tuple[float, jax.Array | None]:
    """The static value, and the traced one that replaces it."""
    if not isinstance(value, jax.Array):
        return _number("scale", value), None
    if value.shape or jnp.iscomplexobj(value):
        raise TypeError(f"scale must be one real number, got {value.dtype}{list(value.shape)}")
    return 1.0, value.astype(jnp.float32)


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
