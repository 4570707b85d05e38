"""`attend`: one primitive, lowered to the CUDA kernel where that serves, and else to `load`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxkv._attention.by_load import attend_by_load
from jaxkv._attention.plan import Options, attention
from jaxkv._cache import arguments as _arguments
from jaxkv._cache.arguments import MAX_INDEX, Indices, Layer
from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import Cache, expect_cache
from jaxkv._cache.format import VALUES
from jaxkv._xla import checks as _checks
from jaxkv._xla import native as _native
from jaxkv._xla import sharding as _sharding
from jaxkv._xla.call import Call
from jaxkv._xla.primitive import Operation, Signature
from jaxkv._xla.sharding import ByHead
from jaxkv.formats import Scaled

_FLOATS = (*VALUES, np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2))


def attend(
    query: jax.Array | np.ndarray,
    cache: Cache,
    block_tables: Indices,
    lengths: Indices,
    *,
    layer: Layer | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    """Causal attention of each sequence's last T tokens, which are already stored.

        cache = jaxkv.store(cache, slots, key, value, layer=layer)
        output = jaxkv.attend(query, cache, block_tables, lengths, layer=layer)

    Args:
        query: `[B, T, Hq, D]`, where Hq is a multiple of the cache's heads.
        block_tables: `[B, M]` block ids. Tokens in a block outside the pool are masked.
        lengths: `[B]`, counting the T query tokens.
        scale: Multiplies the logits; by default `D ** -0.5`.
        window: Each query sees only its last `window` tokens, itself included.
        soft_cap: Logits become `soft_cap * tanh(logits / soft_cap)`.

    Returns:
        `[B, T, Hq, value_dim]` in the query's dtype. A token with nothing to attend to gets zeros.
    """
    spec = expect_cache("cache", cache).spec
    query = jnp.asarray(query)
    tables = _arguments.indices("block_tables", block_tables)
    lengths = _arguments.indices("lengths", lengths)
    index = _arguments.layer(layer, spec.num_layers)
    _check_cache(cache)
    _check_shapes(query, cache, tables, lengths)
    if isinstance(window, int):
        window = min(window, MAX_INDEX)
    options = Options(
        scale=spec.head_dim**-0.5 if scale is None else _number("scale", scale),
        window=MAX_INDEX if window is None else _arguments.count("window", window),
        soft_cap=0.0 if soft_cap is None else _number("soft_cap", soft_cap),
    )
    if soft_cap is not None and not options.soft_cap >= 2**-126:
        raise ValueError(f"soft_cap must be positive, got {soft_cap}; pass None for no cap")
    if not (query.size and tables.size):
        return jnp.zeros_like(query, shape=(*query.shape[:3], spec._widths[1]))
    _checks.below(tables, name="block_tables", limit=cache.num_blocks)
    _checks.below(lengths, name="lengths", limit=tables.shape[1] * spec.block_size + 1)
    _checks.below(index, name="layer", limit=spec.num_layers)
    return _attend(ByHead(query), cache, tables, lengths, index, options=options)


class _Attention(Operation):
    """Chooses its path while lowering, when the platform and each device's shapes are known."""

    def _lower(self, ctx: Any, *values: Any, signature: Signature, split: Any) -> Sequence[Any]:
        if split:
            return super()._lower(ctx, *values, signature=signature, split=split)

        def by_load(*leaves: jax.Array) -> list[jax.Array]:
            operands = _sharding.unwrap(signature.tree.unflatten(leaves))
            return [attend_by_load(*operands, **dict(signature.options))]

        lower = mlir.lower_fun(by_load, multiple_results=True)
        if split is None:
            return lower(ctx, *values)
        # These arrays are one device's already, so the loads must not be split again.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            avals = [x.update(sharding=None) for x in ctx.avals_in]
            return lower(ctx.replace(avals_in=avals), *values)

    def _lower_for_cuda(self, ctx: Any, *values: Any, **parameters: Any) -> Sequence[Any]:
        _native.require_cuda(jax.local_devices())
        served = self._planned(parameters["signature"], ctx.avals_in).call.plan
        return (super()._lower if served else self._lower)(ctx, *values, **parameters)


@functools.partial(_Attention, by_row=True)
def _attend(
    query: Buffer,
    cache: Cache,
    tables: Buffer,
    lengths: Buffer,
    layer: Buffer | None,
    *,
    options: Options,
) -> Call:
    batch, capacity = query.shape[0], tables.shape[1] * cache.spec.block_size
    if capacity >= 2**30 or batch * (capacity + 512) >= 2**34:
        raise ValueError(
            f"block_tables has room for {batch} sequences of {capacity} tokens, but must stay "
            "below 2**30 tokens in a row and 2**34 in all; narrow it, or split the batch"
        )
    output = Buffer((*query.shape[:3], cache.spec._widths[1]), query.dtype, by_head=True)
    return Call("attend", attention(query, cache, tables, lengths, layer, output, options), output)


def _check_cache(cache: Cache) -> None:
    spec = cache.spec
    if len(spec._widths) < 2:
        raise ValueError(
            "cache has no V, which attend needs; use jaxkv.load and your own attention"
        )
    if not isinstance(spec.format, Scaled) and spec._dtype not in _FLOATS:
        raise TypeError(
            f"cache must hold float32, bfloat16, float16, FP8 or a Scaled format, got "
            f"{spec._dtype}; use jaxkv.load and your own attention"
        )


def _check_shapes(query: jax.Array, cache: Cache, tables: jax.Array, lengths: jax.Array) -> None:
    heads, width = cache.spec.num_heads, cache.spec.head_dim
    if query.dtype not in VALUES:
        raise TypeError(f"query must be float32, bfloat16 or float16, got {query.dtype}; cast it")
    if query.ndim != 4 or query.shape[2] % heads or query.shape[3] != width:
        fix = "use query[:, None] for one token" if query.ndim == 3 else "check the cache's spec"
        raise ValueError(
            f"query must be [B, T, Hq, {width}] with Hq a multiple of the cache's {heads} heads, "
            f"got shape {query.shape}; {fix}"
        )
    batch = query.shape[0]
    if tables.ndim != 2 or len(tables) != batch:
        raise ValueError(
            f"block_tables must be [{batch}, M], a row for each sequence of query, got shape "
            f"{tables.shape}; pad short rows with -1"
        )
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths must be [{batch}], one for each sequence of query, got shape "
            f"{lengths.shape}; give padded sequences length 0"
        )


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
