"""Every use of a JAX name that is importable but not promised to stay.

When a new JAX release breaks the package, look here first. Nothing here has a fallback: a name that
has gone must raise, as a guess would give wrong programs.
"""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import batching, mlir, partial_eval


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(operands, axes, **parameters)` returns the results and their batch axes."""
    batching.primitive_batchers[primitive] = rule


def register_independent_results(primitive: Primitive) -> None:
    """Tells dead code elimination and partial evaluation that result i needs only operand i."""

    def drop_unused(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
        eqn = context[-1]  # JAX 0.12 passes one argument more than 0.11, before it.
        invars, outvars = (list(compress(x, used)) for x in (eqn.invars, eqn.outvars))
        return used, eqn.replace(invars=invars, outvars=outvars) if invars else None

    def keep_known_apart(trace: Any, *values: Any) -> list[Any]:
        """One equation for what partial evaluation computes now, and one for what it leaves."""
        results: dict[int, Any] = {}
        for known in (True, False):
            if half := {at: x for at, x in enumerate(values) if x.is_known() == known}:
                outputs = trace.default_process_primitive(primitive, [*half.values()], {})
                results |= zip(half, outputs)
        return [results[at] for at in range(len(values))]

    partial_eval.dce_rules[primitive] = drop_unused
    partial_eval.custom_partial_eval_rules[primitive] = keep_known_apart


def without_effects(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same equations, in a jaxpr that declares none of their effects."""
    return ClosedJaxpr(closed.jaxpr.replace(effects=frozenset()), closed.consts)


def num_devices(ctx: Any) -> int:
    """How many devices XLA may partition the call that is being lowered over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside `shard_map`, arrays are one device's.
        return 1
    return context.num_devices


def program_arguments(ctx: Any, memory_kind: str) -> list[Any]:
    """The MLIR types of the program's arguments in that memory, which their JAX types may hide."""
    main = ctx.module_context.symbol_table["main"]
    if "arg_attrs" not in main.attributes:
        return []
    return [main.arguments[at].type for at in _places(main.attributes["arg_attrs"], memory_kind)]


@functools.lru_cache(maxsize=1)
def _places(attributes: Any, memory_kind: str) -> list[int]:
    """Cached, as each call in a program asks, and a program may have thousands of arguments."""
    return [at for at, x in enumerate(attributes) if f'memory_kind = "{memory_kind}"' in str(x)]
