"""Checks of run-time values, which `checkify` reports and every other program drops."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import get_opaque_trace_state

from jaxkv._xla import unstable
from jaxkv._xla.sharding import replicated

with jax.ensure_compile_time_eval():
    _EAGER = get_opaque_trace_state()


def tracing() -> bool:
    """Whether a transformation is tracing the caller, with `jit` enabled."""
    return get_opaque_trace_state() != _EAGER and not jax.config.values["jax_disable_jit"]


def check(function: Callable[..., None]) -> Callable[..., None]:
    """Decorates `function(*operands, **static)`, which calls `report`.

    A report has an effect, and any effect takes the user's program off JAX's fast dispatch path.
    So it goes into a nested jaxpr that declares none: `checkify` looks inside, and dead code
    elimination removes it. `jax_enable_checks` would reject that jaxpr, so there the effect stays.
    """

    @functools.lru_cache(maxsize=4096)
    def staged(avals: Any, tree: Any, static: Any, strict: bool, *_context: Any) -> tuple[Any, Any]:
        def checks(*arrays: jax.Array) -> None:
            function(*tree.unflatten(arrays), **dict(static))

        (call,) = jax.make_jaxpr(jax.jit(checks))(*avals).eqns
        inner = call.params["jaxpr"]
        inner = inner if strict else unstable.without_effects(inner)
        return call.primitive, {**call.params, "jaxpr": inner}

    @functools.wraps(function)
    def wrapper(*operands: Any, **static: Any) -> None:
        if not tracing():
            return
        arrays, tree = jax.tree.flatten(operands, is_leaf=lambda x: x is None)
        if all(x is not None and x.size for x in arrays):
            avals = tuple(map(jax.typeof, arrays))
            context = jax.sharding.get_abstract_mesh(), jax.dtypes.canonicalize_dtype(int)
            strict = jax.config.values["jax_enable_checks"]
            primitive, parameters = staged(avals, tree, tuple(static.items()), strict, *context)
            primitive.bind(*arrays, **parameters)

    return wrapper


def report(failed: jax.Array, message: str, *values: jax.Array) -> None:
    failed, *shown = _unbatched_if_empty(failed, *values)
    checkify.debug_check(~failed, message, *shown)


@jax.custom_batching.custom_vmap
def _unbatched_if_empty(*values: jax.Array) -> list[jax.Array]:
    """The values, but zeros under a `vmap` of size 0, where `checkify`'s own batching fails."""
    return list(values)


@_unbatched_if_empty.def_vmap
def _(size: int, batched: list[bool], *values: jax.Array) -> tuple[list[jax.Array], list[bool]]:
    if any(b and any(jax.typeof(x).sharding.spec[:1]) for x, b in zip(values, batched)):
        raise ValueError(
            "vmap cannot map jaxkv's calls over an axis that a mesh splits; use shard_map, or give "
            "one call all the rows' indices"
        )
    if size:
        return _unbatched_if_empty(*values), batched
    return [jnp.zeros(x.shape[b:], x.dtype) for x, b in zip(values, batched)], [False] * len(values)


def _below(values: jax.Array, *, name: str, limit: int, distinct: bool = False) -> None:
    """Negative values are padding."""
    largest = values.max()
    report(largest >= limit, f"jaxkv: {name} must be below {limit}, got {{}}", largest)
    if distinct:
        ordered = jnp.sort(replicated(values).ravel())
        repeated = jnp.where(ordered[1:] == ordered[:-1], ordered[1:], -1).max(initial=-1)
        report(repeated >= 0, f"jaxkv: {name} must not repeat, got {{}} twice", repeated)


below = check(_below)


def _live(src: jax.Array, dst: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A pair is padding if either side is."""
    src, dst = replicated(src), replicated(dst)
    return jnp.where(dst < 0, -1, src), jnp.where(src < 0, -1, dst)


@check
def pairs(src: jax.Array, dst: jax.Array, *, unit: str, limits: tuple[int, int]) -> None:
    src, dst = _live(src, dst)
    _below(src, name=f"src_{unit}", limit=limits[0])
    _below(dst, name=f"dst_{unit}", limit=limits[1], distinct=True)


@check
def disjoint(src: jax.Array, dst: jax.Array) -> None:
    # Sorted together, an index that is on both sides has a source next to a destination.
    ids = jnp.concatenate(_live(src, dst))
    ids, is_dst = jax.lax.sort((ids, jnp.arange(len(ids)) >= len(src)), num_keys=1)
    shared = jnp.where((ids[1:] == ids[:-1]) & (is_dst[1:] != is_dst[:-1]), ids[1:], -1).max()
    message = "jaxkv: disjoint=True, but {} is both a source and a destination"
    report(shared >= 0, message, shared)


@check
def equal_scales(source: list[Any], target: list[Any], *, spans: tuple[Any, Any]) -> None:
    """Static scales. Each side lists `(scales, layer)` for every cache that may hold the layer.

    `spans` gives (first layer, layers, first head, heads) for each of those caches, with a count of
    0 for an axis that is absent or not sliced.
    """
    (a, in_source), (b, in_target) = map(_picked_scales, (source, target), spans)
    message = "jaxkv: the static scales of source and target differ; use allocate_like or convert"
    report(in_source & in_target & (a != b).any(), message)


def _picked_scales(candidates: list[Any], spans: tuple[Any, ...]) -> tuple[Any, Any]:
    """The flat scales of the candidate whose layer is in range, and whether there is one."""
    picked: Any = 0.0
    found: Any = False
    for (arrays, layer), (first, count, head, heads) in zip(candidates, spans):
        scales = jnp.stack([replicated(jax.device_put(x, jax.memory.Space.Device)) for x in arrays])
        inside = (layer >= 0) & (layer < (scales.shape[1] if count else 1))
        if count:
            start = first + jnp.where(inside, layer, 0)  # Or `checkify.index_checks` reports it.
            scales = jax.lax.dynamic_slice_in_dim(scales, start, count, axis=1)
        scales = scales[..., head : head + heads] if heads else scales
        picked, found = jnp.where(inside, scales.ravel(), picked), found | inside
    return picked, found
