"""`HotBuffer`, and the checks of the arguments that come with one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._cache import arguments
from jaxkv._cache.arguments import MAX_INDEX, Indices, Layer
from jaxkv._sparse.plan import MAX_ENTRIES
from jaxkv._xla import checks


class HotBuffer(NamedTuple):
    """Which tokens of R requests are on the device, and where. Make one with `hot_buffer`.

    Attributes:
        tokens: int32 `[R, N]` or `[L, R, N]`: the position in each entry, or -1.
        lru: Of the same shape, int32 or int16: the entries, oldest first.
        slots: int32 `[R, N + 1]`: each entry's device slot. Entry N holds the newest token.
    """

    tokens: jax.Array
    lru: jax.Array
    slots: jax.Array


def expect_hot(hot: Any) -> HotBuffer:
    """With JAX arrays whose types and shapes agree."""
    if not isinstance(hot, HotBuffer):
        raise TypeError(
            f"hot must be a HotBuffer, got {type(hot).__name__}; make one with sparse.hot_buffer"
        )
    for name, array in hot._asdict().items():
        dtype = getattr(array, "dtype", type(array).__name__)
        if dtype != np.int32 and (name != "lru" or dtype != np.int16):
            raise TypeError(
                f"hot.{name} must be an array of int32{' or int16' * (name == 'lru')}, got "
                f"{dtype}; use jnp.asarray(..., jnp.int32)"
            )
    rows = state_shape("hot.slots", hot.slots)
    shape = hot.tokens.shape
    if shape != hot.lru.shape or shape[-2:] != rows or len(shape) > 3 or 0 in shape:
        raise ValueError(
            f"hot.tokens and hot.lru must both be [R, N] = {rows} or [L, R, N], as hot.slots is "
            f"[R, N + 1], got {shape} and {hot.lru.shape}; make them with sparse.hot_buffer"
        )
    return HotBuffer(*map(jnp.asarray, hot))


def state_shape(name: str, slots: jax.Array) -> tuple[int, int]:
    """R and N."""
    if slots.ndim != 2 or not len(slots) or not 1 <= slots.shape[1] - 1 <= MAX_ENTRIES:
        raise ValueError(
            f"{name} must be [R, N + 1] with R at least 1 and N from 1 to {MAX_ENTRIES}, got "
            f"{slots.shape}; give each request one row of device slots"
        )
    return len(slots), slots.shape[1] - 1


def expect_rows(
    hot: HotBuffer, lengths: Indices, requests: Indices | None, *, writes: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Each row's length, and any requests."""
    lengths, limit = arguments.indices("lengths", lengths), len(hot.slots)
    if lengths.ndim != 1:
        raise ValueError(f"lengths must be [B], got {lengths.shape}; pass one for each row")
    if requests is None:
        if len(lengths) > limit:
            raise ValueError(
                f"lengths must have at most the hot buffer's {limit} rows, got {len(lengths)}; "
                "pass requests=, with -1 for padded rows"
            )
        return lengths, None
    requests = arguments.indices("requests", requests)
    if requests.shape != lengths.shape:
        raise ValueError(
            f"requests must be [B] = {lengths.shape} like lengths, got {requests.shape}; "
            "pad it with -1"
        )
    checks.below(requests, name="requests", limit=limit, distinct=writes)
    return lengths, requests


def expect_selected(hot: HotBuffer, selected: Indices, rows: int, group_size: int) -> jax.Array:
    selected, entries = arguments.indices("selected", selected), hot.tokens.shape[-1]
    if selected.ndim != 2 or len(selected) != rows:
        raise ValueError(
            f"selected must be [B, K] with B = {rows} like lengths, got {selected.shape}; "
            "pass one row for each length"
        )
    if selected.shape[1] * group_size > entries:
        raise ValueError(
            f"selected must fit the hot buffer, K * group_size <= {entries}, got "
            f"{selected.shape[1]} * {group_size}; select fewer or give it more entries"
        )
    if selected.size * group_size > MAX_INDEX:
        raise ValueError(
            f"selected must stand for fewer than 2**31 positions, got {selected.shape} * "
            f"{group_size}; split the batch"
        )
    return selected


def expect_host_slots(hot: HotBuffer, host_slots: Indices) -> jax.Array:
    host_slots = arguments.indices("host_slots", host_slots)
    if host_slots.ndim != 2 or len(host_slots) != len(hot.slots):
        raise ValueError(
            f"host_slots must be [R, max length] with R = {len(hot.slots)} like hot.slots, got "
            f"{host_slots.shape}; pass the rows of all requests, not only the batch's"
        )
    return host_slots


def expect_layer(hot: HotBuffer, value: Layer | None, *caches: int | None) -> jax.Array | None:
    """The scalar that picks a layer of the hot buffer and of caches with these layer counts."""
    own = len(hot.tokens) if hot.tokens.ndim == 3 else None
    fewest = min(filter(None, (own, *caches)), default=None)
    if not any(caches) and (value is None) != (own is None):
        raise ValueError(
            f"layer is required, as the hot buffer has {own} layers; pass layer="
            if own
            else "layer was given, but no argument has a layer axis; leave it out"
        )
    index = arguments.layer(value, fewest)
    checks.below(index, name="layer", limit=fewest)
    return index
