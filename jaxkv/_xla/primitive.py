"""Turns a planner into a JAX primitive, with shape, lowering, batching and sharding rules."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir

from jaxkv._cache.buffer import Buffer
from jaxkv._cache.cache import UNPINNED, UNPINNED_MESSAGE, on_host
from jaxkv._xla import native, sharding, unstable
from jaxkv._xla.call import VERSION, Call, SlowPathWarning, attributes, digest


class Signature(NamedTuple):
    """The static side of a call."""

    tree: Any
    options: tuple[tuple[str, Any], ...]
    hosts: tuple[bool, ...]  # kept here, as XLA's partitioner forgets memory spaces

    def __repr__(self) -> str:
        return str(dict(self.options))


class Planned(NamedTuple):
    operands: list[Buffer]
    results: list[Buffer]  # without static scales, which no call writes
    call: Call


class Operation:
    """A primitive made from `planner(*operands, **options) -> Call`.

    Calling it takes pytrees of arrays and hashable options. The planner sees a `Buffer` for each
    array, also inside caches. Wrap arrays `[..., H, n]` in `ByHead`, so that they are split as a
    sharded cache's heads are; every other array is replicated.

    Args:
        by_row: Whether each result, and each operand that is no cache or scalar, has one leading
            axis of independent rows, and the kernel also takes a scalar once for each row.
            `vmap` over one shared cache is then a single call.
    """

    def __init__(self, planner: Callable[..., Call], by_row: bool = False) -> None:
        self.planner, self.by_row = planner, by_row
        self.primitive = Primitive(f"jaxkv_{planner.__name__.strip('_')}")
        self.primitive.multiple_results = True
        self.primitive.def_impl(self._evaluate)
        self.primitive.def_abstract_eval(self._abstract_eval)
        for platform, lower in (("cpu", self._lower), ("cuda", self._lower_for_cuda)):
            mlir.register_lowering(self.primitive, _refusing_unpinned(lower), platform=platform)
        unstable.register_batching(self.primitive, self._batch)
        ad.primitive_jvps[self.primitive] = self._refuse_jvp
        self._plan = functools.lru_cache(maxsize=4096)(self._plan_uncached)
        self._split = functools.lru_cache(maxsize=4096)(self._split_uncached)
        self._jitted = jax.jit(self.primitive.bind, static_argnames=("signature", "split"))

    def __call__(self, *operands: Any, **options: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        signature = Signature(tree, tuple(options.items()), tuple(map(on_host, leaves)))
        planned = self._planned(signature, leaves)
        arrays = dict(zip(planned.operands, leaves))
        arrays |= zip(planned.results, self._bind(signature, *leaves))
        return jax.tree.map(arrays.get, planned.call.results)

    def _bind(self, signature: Signature, *leaves: Any) -> Sequence[jax.Array]:
        avals = tuple(map(jax.typeof, leaves))
        mesh = sharding.mesh_of(avals)
        split = self._split(signature, avals, mesh) if mesh else None
        return self.primitive.bind(*leaves, signature=signature, split=split)

    def _planned(self, signature: Signature, leaves: Sequence[Any]) -> Planned:
        return self._plan(signature, tuple((x.shape, np.dtype(x.dtype)) for x in leaves))

    def _plan_uncached(self, signature: Signature, types: tuple[Any, ...]) -> Planned:
        operands = [Buffer(shape, dtype, x) for (shape, dtype), x in zip(types, signature.hosts)]
        arguments = sharding.unwrap(signature.tree.unflatten(operands))
        call = self.planner(*arguments, **dict(signature.options))
        caches = sharding.caches_in(arguments)
        static = {scale for cache in caches if cache.spec._static for scale in cache.scales}
        return Planned(
            operands, [x for x in jax.tree.leaves(call.results) if x not in static], call
        )

    def _split_uncached(self, signature: Signature, avals: tuple[Any, ...], mesh: Any) -> Any:
        """The jaxpr that runs this call on each device's heads."""
        operands, results, call = self._planned(signature, avals)
        return sharding.split(
            functools.partial(self._bind, signature),
            functools.partial(self.primitive.bind, signature=signature, split=False),
            signature.tree.unflatten(operands),
            results,
            sharding.caches_in(call.results),
            avals,
            mesh,
        )

    def _evaluate(self, *leaves: Any, **parameters: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return self._jitted(*leaves, **parameters)

    def _abstract_eval(self, *avals: Any, signature: Signature, split: Any) -> list[Any]:
        operands, results, call = self._planned(signature, avals)
        given = dict(zip(operands, avals))
        caches = set(jax.tree.leaves(sharding.caches_in(signature.tree.unflatten(operands))))
        axes = {x: aval.manual_axis_type.varying for x, aval in given.items()}
        of_indices = frozenset().union(*(axes[x] for x in operands if x not in caches))
        of_stored = frozenset().union(*(axes[x] for x in operands if x not in call.unstored))
        of_all = frozenset().union(*axes.values())
        types = []
        for at, result in enumerate(results):
            varying = of_all if result in call.unstored else of_stored
            varying = of_indices if result in call.of_indices else varying
            aval = given.get(result) or jax.core.ShapedArray(result.shape, result.dtype)
            mesh = jax.sharding.get_abstract_mesh()
            replicated = jax.sharding.NamedSharding(mesh, jax.P(*[None] * aval.ndim))
            placement = aval.sharding if mesh.empty else replicated
            aval = aval.update(sharding=split.out_avals[at].sharding if split else placement)
            types.append(
                aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))
            )
        return types

    def _lower(
        self, ctx: Any, *values: Any, signature: Signature, split: Any, gpu: bool = False
    ) -> Sequence[Any]:
        if split:
            return mlir.lower_fun(jaxpr_as_fun(split), multiple_results=True)(ctx, *values)
        operands, results, call = self._planned(signature, ctx.avals_in)
        if split is None:
            sharding.refuse_unknown_mesh(ctx, signature.tree.unflatten(operands))
        used = dict.fromkeys(x for x in jax.tree.leaves(call.plan) if isinstance(x, Buffer))
        known = dict(zip(operands, values))
        written = set(results)
        updated = [x for x in used if x in known and x in written]
        inputs = updated + [x for x in used if x in known and x not in written]
        outputs = updated + [x for x in used if x not in known]
        place = {x: at for at, x in enumerate(inputs + outputs)}
        avals = dict(zip(operands, ctx.avals_in))
        avals_in = [avals[x] for x in inputs]
        avals |= zip(results, ctx.avals_out)
        avals_out = [avals.get(x) or jax.core.ShapedArray(x.shape, x.dtype) for x in outputs]
        rule = jax.ffi.ffi_lowering(
            f"jaxkv_{call.gpu_target if gpu and call.gpu_target else call.target}",
            operand_output_aliases={at: at for at in range(len(updated))},
            has_side_effect=call.ordered,
        )
        ctx = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        plan = attributes(call.plan, place.__getitem__)
        named = {"version": VERSION, "in_place": len(updated), "plan": plan, "digest": digest(plan)}
        known |= zip(outputs, rule(ctx, *(known[x] for x in inputs), **named))
        return [known[x] for x in results]

    def _lower_for_cuda(self, ctx: Any, *values: Any, **parameters: Any) -> Sequence[Any]:
        if text := self._planned(parameters["signature"], ctx.avals_in).call.gpu_warning:
            warnings.warn(text, SlowPathWarning, stacklevel=1)
        native.require_cuda(jax.local_devices())
        return self._lower(ctx, *values, gpu=True, **parameters)

    def _batch(
        self, leaves: Sequence[Any], axes: Sequence[int | None], *, signature: Signature, split: Any
    ) -> tuple[Sequence[jax.Array], list[int]]:
        mapped = [axis is not None for axis in axes]
        if any(host and m for host, m in zip(signature.hosts, mapped)):
            raise ValueError(
                "vmap cannot map over pinned_host caches, as XLA cannot slice them; keep one host "
                "pool, and give one call all the rows' indices"
            )
        leaves = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes)]
        # A batch is taken in slices, which would not outlive a move in the background.
        options = tuple(option for option in signature.options if option[0] != "background")
        signature = signature._replace(options=options)
        size = leaves[mapped.index(True)].shape[0]
        types = [jax.ShapeDtypeStruct(x.shape[m:], x.dtype) for x, m in zip(leaves, mapped)]
        operands, results, _ = self._planned(signature, types)
        arguments = signature.tree.unflatten(operands)
        state = set(results).difference(sharding.by_head_in(arguments))  # Rows may be copied.
        if any(x in state and not m for x, m in zip(operands, mapped)):
            raise ValueError(
                "vmap over writes to one shared cache would need a copy of it for each row; "
                "give one call all the rows' indices, or map over the cache too"
            )
        caches = set(jax.tree.leaves(sharding.caches_in(arguments)))
        if self.by_row and size and not any(m and x in caches for x, m in zip(operands, mapped)):
            rows = results[0].shape[0]

            def fold(x: Any, operand: Buffer, is_mapped: bool) -> Any:
                if operand in caches or not (is_mapped or operand.shape):
                    return x
                shape = operand.shape or (rows,)
                x = jnp.broadcast_to(x if operand.shape else x[:, None], (size, *shape))
                return x.reshape(size * rows, *shape[1:])

            folded = self._bind(signature, *map(fold, leaves, operands, mapped))
            outputs: Any = [x.reshape(size, rows, *x.shape[1:]) for x in folded]
        else:

            def one(row: list[Any]) -> list[jax.Array]:
                given = (a if b is None else b.view(a.dtype) for a, b in zip(leaves, row))
                return list(map(_as_bits, self._bind(signature, *given)))

            bits = jax.lax.map(one, [_as_bits(x) if m else None for x, m in zip(leaves, mapped)])
            outputs = [x.view(result.dtype) for x, result in zip(bits, results)]
        return outputs, [0] * len(outputs)

    def _refuse_jvp(self, *_: Any, **__: Any) -> None:
        raise TypeError(
            "jaxkv's operations cannot be differentiated; pass their keys, values and queries "
            "through jax.lax.stop_gradient"
        )


def _refusing_unpinned(lower: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses a cache that may be an unpinned argument of the program, or a shard or layer of one.

    A traced array does not show that memory, so only the lowering can.
    """

    def checked(ctx: Any, *values: Any, signature: Signature, split: Any) -> Any:
        for given in unstable.program_arguments(ctx, UNPINNED):
            for cache in sharding.caches_in(signature.tree.unflatten(values)):
                for used in (x.type for x in cache.arrays):
                    is_part = math.prod(given.shape) % math.prod(used.shape) == 0
                    if is_part and given.element_type == used.element_type:
                        raise ValueError(UNPINNED_MESSAGE)
        return lower(ctx, *values, signature=signature, split=split)

    return checked


def _as_bits(x: jax.Array) -> jax.Array:
    """XLA may slice narrow floats by way of float32, which changes the bits of a NaN."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.view(f"u{x.dtype.itemsize}") if narrow else x


def read_by_row(planner: Callable[..., Call]) -> Operation:
    """The decorator for `Operation(planner, by_row=True)`."""
    return Operation(planner, by_row=True)
