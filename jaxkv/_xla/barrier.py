"""An optimization barrier that orders work for XLA, but joins no values in JAX's eyes.

Each result of `jax.lax.optimization_barrier` depends on every operand. JAX then keeps a fork whose
join is dead code, or moves a fork out of a loop and leaves its join inside.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxkv._xla import unstable


def barrier(*trees: Any) -> Any:
    """Nothing that uses one of the resulting arrays starts before all the used ones are ready."""
    arrays, rebuild = split(trees, _is_plain)
    return rebuild(_barrier.bind(*arrays))


def split(
    tree: Any, wanted: Callable[[Any], bool] = lambda _: True
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The wanted traced leaves, and a function that puts others in their places. The rest stay."""
    leaves, structure = jax.tree.flatten(tree)
    places = [at for at, x in enumerate(leaves) if isinstance(x, jax.core.Tracer) and wanted(x)]
    kept = {at: leaves[at] for at in set(range(len(leaves))).difference(places)}

    def rebuild(others: Sequence[Any]) -> Any:  # It may outlive their trace, so it holds none.
        new = kept | dict(zip(places, others, strict=True))
        return jax.tree.unflatten(structure, [new[at] for at in range(len(new))])

    return [leaves[at] for at in places], rebuild


def _is_plain(x: Any) -> bool:
    """False for references, tokens, random keys and values that JAX lowers to other arrays."""
    aval = jax.typeof(x)
    is_array = isinstance(aval, jax.core.ShapedArray) and not aval.is_high
    return is_array and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)


_barrier = Primitive("jaxkv_barrier")
_barrier.multiple_results = True
_barrier.def_impl(lambda *values: values)
_barrier.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_barrier, mlir.lower_fun(lambda *xs: jax.lax.optimization_barrier(xs)))
unstable.register_batching(_barrier, lambda values, axes: (_barrier.bind(*values), axes))
ad.primitive_jvps[_barrier] = lambda values, tangents: (_barrier.bind(*values), tangents)
unstable.register_independent_results(_barrier)
