"""Updates that run only if the device finds work for them."""

from collections.abc import Callable
from typing import TypeVar

import jax

State = TypeVar("State")


def update_if(condition: jax.Array, change: Callable[[State], State], state: State) -> State:
    """`change(state)`, which must change nothing unless `condition` holds. It may run even so.

    JAX 0.10 copies the state if the false branch writes too.
    """
    return jax.lax.cond(_for_any_row(condition), change, lambda same: same, state)


@jax.custom_batching.custom_vmap
def _for_any_row(condition: jax.Array) -> jax.Array:
    """Under `vmap`, a batched condition would run both branches, and so copy the state."""
    return condition


@_for_any_row.def_vmap
def _(size: int, batched: list[bool], condition: jax.Array) -> tuple[jax.Array, bool]:
    return _for_any_row(condition.any()), False
