"""An optimization barrier that keeps each value's type, and need not keep dead code alive.

`jax.lax.optimization_barrier` keeps all its operands if one result is used, and inside `shard_map`
JAX 0.10 marks all its results as varying.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval


def barrier(*trees: Any, loose: Any = ()) -> Any:
    """`(*trees, *loose)`. Nothing that uses a result starts before all traced arguments are ready.

    If any result is used, all of `trees` is computed. A leaf of `loose` is computed only if its own
    result is used.
    """
    traced, rebuild = split((*trees, *loose))
    return rebuild(_barrier.bind(*traced, held=len(split(trees)[0])))


def split(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The traced values, and a function that puts others in their places. Other leaves stay."""
    leaves, structure = jax.tree.flatten(tree)
    places = [at for at, leaf in enumerate(leaves) if _is_traced(leaf)]
    kept = {at: leaf for at, leaf in enumerate(leaves) if not _is_traced(leaf)}

    def rebuild(others: Sequence[Any]) -> Any:  # It may outlive their trace, so it holds none.
        new = kept | dict(zip(places, others, strict=True))
        return jax.tree.unflatten(structure, [new[at] for at in range(len(new))])

    return [leaves[at] for at in places], rebuild


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and not isinstance(jax.typeof(x), jax.ref.AbstractRef)


def _drop_unused(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    eqn = context[-1]  # JAX 0.12 passes one argument more than 0.11, before it.
    if not any(used):
        return used, None
    kept = [is_used or at < eqn.params["held"] for at, is_used in enumerate(used)]
    invars, outvars = (list(compress(x, kept)) for x in (eqn.invars, eqn.outvars))
    return kept, eqn.replace(invars=invars, outvars=outvars)


_barrier = Primitive("jaxkv_barrier")
_barrier.multiple_results = True
_barrier.def_impl(lambda *values, held: values)
_barrier.def_abstract_eval(lambda *avals, held: avals)
mlir.register_lowering(
    _barrier, mlir.lower_fun(lambda *values, held: jax.lax.optimization_barrier(values))
)
batching.primitive_batchers[_barrier] = lambda xs, axes, held: (_barrier.bind(*xs, held=held), axes)
ad.primitive_jvps[_barrier] = lambda xs, dxs, held: (_barrier.bind(*xs, held=held), dxs)
partial_eval.dce_rules[_barrier] = _drop_unused
