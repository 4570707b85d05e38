"""`rotate_and_store` and its checks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv._cache.arguments import Indices, Layer
from jaxkv._cache.cache import Cache, mesh_axes
from jaxkv._cache.format import VALUES
from jaxkv._rotate import plan
from jaxkv._tokens import values
from jaxkv._xla import sharding
from jaxkv._xla.primitive import Operation
from jaxkv._xla.sharding import ByHead

_rotate = Operation(plan.rotate)


def rotate_and_store(
    cache: Cache,
    slots: Indices,
    qkv: ArrayLike | Sequence[ArrayLike],
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    layer: Layer | None = None,
    interleaved: bool = False,
    norms: Sequence[ArrayLike] | None = None,
    eps: float = 1e-6,
) -> tuple[Cache, jax.Array]:
    """Norms and rotates Q and K, stores K and V, and returns the new cache and the query.

    The arithmetic is float32, rounded once to `qkv`'s dtype. K and V then get the bytes that
    `store` would give them. Under a donating `jit` it is in place.

    Args:
        slots: Of any shape. A negative or too large one is skipped, but its query is still rotated.
        qkv: `slots.shape + (Hq + 2 * H, D)`, with Q's heads, then K's, then V's; or `(q, k, v)`.
        cos, sin: `slots.shape + (R / 2,)`. In the first R values of a head, each pair `(a, b)`
            becomes `(a cos - b sin, a sin + b cos)`.
        layer: Required if the cache has layers.
        interleaved: Whether pairs are `(2i, 2i + 1)`, and not `(i, i + R / 2)`.
        norms: `(q_weight, k_weight)`, each `[D]`. Each head of Q and K then first becomes
            `x * rsqrt(mean(x**2) + eps) * weight`.
    """
    slots, index = values.locate(cache, slots, layer, writes=True)
    spec = cache.spec
    if len(spec._widths) == 1:
        raise ValueError("cache has no V; rotate its rows yourself, and use jaxkv.store")
    heads = (_tuple if isinstance(qkv, tuple | list) else _fused)(qkv, slots, cache)
    cos, sin = _angles(cos, sin, slots, spec.head_dim)
    weights = None if norms is None else _norms(norms, spec.head_dim)
    options = _options(interleaved, eps)

    def run(heads: list[jax.Array], *place: jax.Array | None) -> Any:
        marked: list[Any] = heads
        if len(heads) > 1:  # A lone KV head is on every device.
            marked = [ByHead(heads[0], leads=True)]
            marked += map(ByHead, heads[1:]) if spec.num_heads > 1 else heads[1:]
        return _rotate(cache, plan.Operands(marked, cos, sin, weights, *place), **options)

    alike = heads[0].dtype == heads[-1].dtype
    if slots.size and alike and plan.can_store(cache, slots.size, 2 * cos.shape[1]):
        cache, query = run(heads, slots.ravel(), index)
    else:
        query, key = run(heads[:2]) if slots.size else _split(heads, cache)[:2]
        cache = values.store(cache, slots.ravel(), key, _split(heads, cache)[2], layer=layer)
    return cache, query.reshape(*slots.shape, *query.shape[1:])


def _fused(given: Any, slots: jax.Array, cache: Cache) -> list[jax.Array]:
    """The one array as rows, or its three parts where XLA is free to shard them."""
    if len(set(widths := cache.spec._widths)) > 1:
        raise ValueError(f"K and V have widths {widths[0]} and {widths[1]}; pass qkv as (q, k, v)")
    qkv = _query_rows("qkv", _projection("qkv", given), slots, cache, 2 * cache.spec.num_heads)
    pool, rows = jax.typeof(cache.arrays[0]), jax.typeof(qkv)
    mesh = sharding.mesh_of([pool, rows])
    for axis in jax.tree.leaves((mesh_axes(cache, pool.sharding.spec)[0], rows.sharding.spec[1])):
        if mesh.shape[axis] > 1:
            raise ValueError(
                f"heads are split over {axis!r}, which a fused qkv cannot be; pass (q, k, v), or "
                "call this inside jax.shard_map"
            )
    return _split([qkv], cache) if mesh and mesh.auto_axes else [qkv]


def _tuple(given: Any, slots: jax.Array, cache: Cache) -> list[jax.Array]:
    if len(given) != 3:
        raise ValueError(f"qkv must be one array or (q, k, v), got {len(given)} items")
    if any(x is None for x in given):
        raise TypeError("qkv must be one array or (q, k, v), got None among them; pass all three")
    query, key = _projection("q", given[0]), _projection("k", given[1])
    if query.dtype != key.dtype:
        raise TypeError(f"q and k must have one dtype, got {query.dtype} and {key.dtype}; cast one")
    pairs = zip("kv", (key, _projection("v", given[2])), cache.spec._widths)
    rows = [values.as_rows(name, x, slots, cache, width) for name, x, width in pairs]
    return [_query_rows("q", query, slots, cache), *rows]


def _projection(name: str, given: ArrayLike) -> jax.Array:
    x = jnp.asarray(given)
    if x.dtype not in VALUES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {x.dtype}; cast it")
    return x


def _query_rows(
    name: str, x: jax.Array, slots: jax.Array, cache: Cache, others: int = 0
) -> jax.Array:
    """As `[rows, Hq + others, D]`."""
    heads, width = cache.spec.num_heads, cache.spec.head_dim
    count = x.shape[-2] if x.ndim > 1 else 0
    if x.shape != (*slots.shape, count, width) or count <= others or count % heads:
        shape = ", ".join(map(str, (*slots.shape, f"Hq + {others}" if others else "Hq", width)))
        raise ValueError(
            f"{name} must be [{shape}] for slots of shape {slots.shape}, with Hq a multiple of the "
            f"cache's {heads} heads, got shape {x.shape}; give the heads an axis of their own"
        )
    return values.flattenable(x, slots.ndim).reshape(slots.size, count, width)


def _split(heads: list[jax.Array], cache: Cache) -> list[jax.Array]:
    if len(heads) > 1:
        return heads
    total, count = heads[0].shape[1], cache.spec.num_heads
    return jnp.split(heads[0], (total - 2 * count, total - count), axis=1)


def _angles(cos: ArrayLike, sin: ArrayLike, slots: jax.Array, width: int) -> list[jax.Array]:
    """As `[rows, R / 2]`."""
    if cos is None or sin is None:
        raise TypeError(
            f"cos and sin are required; to rotate nothing, pass jnp.zeros({(*slots.shape, 0)})"
        )
    both = _floats("cos and sin", (cos, sin))
    shape = both[0].shape
    if not shape or both[1].shape != shape or shape[:-1] != slots.shape or 2 * shape[-1] > width:
        raise ValueError(
            f"cos and sin must be slots.shape + (R / 2,), with R / 2 at most {width // 2}, got "
            f"shapes {shape} and {both[1].shape} for slots of shape {slots.shape}; pass "
            "table[positions], with each angle once"
        )
    return [values.flattenable(x, slots.ndim).reshape(slots.size, shape[-1]) for x in both]


def _norms(given: Sequence[ArrayLike], width: int) -> list[jax.Array]:
    if not isinstance(given, tuple | list) or len(given) != 2 or any(x is None for x in given):
        raise TypeError("norms must be (q_weight, k_weight) or None; use ones for no weight")
    both = _floats("norms", given)
    if any(x.shape != (width,) for x in both):
        raise ValueError(
            f"norms must each be [{width}], got shapes {both[0].shape} and {both[1].shape}; apply "
            "a norm that spans the heads, or differs between them, yourself"
        )
    return both


def _floats(name: str, given: Sequence[ArrayLike]) -> list[jax.Array]:
    """Two arrays in one type that the kernels read: their own, or else float32."""
    a, b = map(jnp.asarray, given)
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (a, b)):
        raise TypeError(f"{name} must be floats, got {a.dtype} and {b.dtype}; cast them")
    as_they_are = a.dtype == b.dtype and a.dtype in VALUES
    return [x if as_they_are else x.astype(jnp.float32) for x in (a, b)]


def _options(interleaved: Any, eps: Any) -> dict[str, Any]:
    for name, value in (("interleaved", interleaved), ("eps", eps)):
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} must be a Python value; close over it, or mark it static")
        if value is None or isinstance(value, str) or np.ndim(value):
            kind = "one number" if name == "eps" else "True or False"
            raise TypeError(f"{name} must be {kind}, got {value!r}")
    if not 0 <= float(eps) < 2**127:
        raise ValueError(f"eps must be 0 or more, and finite in float32, got {eps}")
    return {"interleaved": bool(interleaved), "eps": float(eps)}
