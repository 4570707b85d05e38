"""A call to a handler, and its plan as the integers that the handler reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxkv._cache.buffer import Buffer

VERSION = 1
"""`kPlanVersion` in cc/ffi/reader.cc. Exported programs carry their plans between releases."""


class Call(NamedTuple):
    """What a planner returns.

    Attributes:
        target: The handler's name in cc/ffi/module.cc, without `jaxkv_`.
        plan: See `fields`. A buffer in it that is no operand or result is device scratch.
        results: A pytree of buffers. An operand among them is updated in place.
        ordered: Whether XLA must keep the call even if nothing uses its results.
        of_indices: The results that no cache affects. Inside `shard_map` they do not vary with one.
    """

    target: str
    plan: Any
    results: Any
    ordered: bool = False
    of_indices: tuple[Buffer, ...] = ()


def fields(plan: Any) -> Iterator[int | Buffer]:
    """A named tuple gives its fields, any other sequence its length first, and None nothing."""
    if isinstance(plan, tuple | list):
        if not hasattr(plan, "_fields"):
            yield len(plan)
        for field in plan:
            yield from fields(field)
    elif isinstance(plan, float):
        yield int(np.float32(plan).view(np.uint32))
    elif plan is not None:
        yield plan


def optional(indices: Buffer | None) -> tuple[Buffer, ...]:
    """The field that `Reader::indices` reads."""
    return () if indices is None else (indices,)
