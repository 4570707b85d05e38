"""A call to a handler, and its plan as the named attributes that the handler reads."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxkv._cache.buffer import Buffer

VERSION = 3
"""`kPlanVersion` in cc/xla/module.cc. Exported programs carry their plans between releases."""


class SlowPathWarning(UserWarning):
    """No fast kernel serves a call that was lowered for a GPU. The text says what to change."""


class Call(NamedTuple):
    """What a planner returns.

    Attributes:
        target: The handler's name in cc/xla/module.cc, without `jaxkv_`.
        plan: See `attributes`. A buffer in it that is no operand or result is device scratch.
        results: A pytree of buffers. An operand among them is updated in place.
        ordered: Whether XLA must keep the call even if nothing uses its results.
        of_indices: The results that no cache affects. Inside `shard_map` they do not vary with one.
        unstored: Operands, and the only results that vary with them inside `shard_map`.
        gpu_target: Replaces `target` on a GPU.
        gpu_warning: The text of a `SlowPathWarning`.
    """

    target: str
    plan: Any
    results: Any
    ordered: bool = False
    of_indices: tuple[Buffer, ...] = ()
    unstored: tuple[Buffer, ...] = ()
    gpu_target: str | None = None
    gpu_warning: str | None = None


def attributes(plan: Any, place: Callable[[Buffer], int]) -> Any:
    """The plan as cc/xla/plan.h reads it, where `place` numbers the call's buffers.

    A named tuple becomes a dictionary of its fields, and a list one whose keys are "0", "1" and so
    on. A dtype and None become their names.
    """
    if isinstance(plan, tuple | list):
        names = getattr(plan, "_fields", map(str, range(len(plan))))
        return {name: attributes(field, place) for name, field in zip(names, plan)}
    if isinstance(plan, Buffer):
        return np.uint32(place(plan))
    if isinstance(plan, float):
        return np.float32(plan)
    return str(plan) if plan is None or isinstance(plan, np.dtype) else plan


def digest(attributes: Any) -> np.int64:
    """What a handler knows a plan by, so that it loads that plan's kernels only once."""
    return np.frombuffer(hashlib.sha256(repr(attributes).encode()).digest(), np.int64)[0]
