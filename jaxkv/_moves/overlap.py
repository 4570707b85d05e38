"""Offloads and restores that use the host link while a step runs.

The step may overwrite the blocks being offloaded and read those being replaced, so both go through
rows on the device. Moves between those rows and the host run on a side stream, from a fork to a
join; barriers hold the step between the two.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxkv._cache.arguments import Indices
from jaxkv._cache.cache import Cache, mesh_axes
from jaxkv._moves import execute as _execute
from jaxkv._moves import primitives as _copying
from jaxkv._moves.transfer import Caches, Layers, Route, Side, Target, Trip, checked, trip
from jaxkv._xla import checks as _checks
from jaxkv._xla.barrier import barrier, split
from jaxkv._xla.sharding import ByHead, mesh_of

Host = TypeVar("Host", bound=Caches)
Out = TypeVar("Out")
Blocks = tuple[Indices, Indices] | None


def with_transfers(
    step: Callable[..., tuple[Target, Out]],
    cache: Target,
    host: Host,
    *args: Any,
    offload: Blocks = None,
    restore: Blocks = None,
    layer: Layers = None,
) -> tuple[Target, Host, Out]:
    """Returns `(cache, host, out)` as these lines would, but the link works while `step` runs:

        host = transfer_blocks(cache, host, *offload, layer=layer)
        cache, out = step(cache, *args)
        cache = transfer_blocks(host, cache, *restore, layer=layer)

    It uses device scratch the size of the blocks moved. Nothing overlaps outside `jit`, or with
    Auto mesh axes.

    Args:
        step: As under `jit`, it must return what it changes in its arguments.
        offload: `(src_blocks, dst_blocks)`, from `cache` to `host`.
        restore: `(src_blocks, dst_blocks)`, from `host` to `cache`.
    """
    overlap = _checks.tracing()
    rebuild: Any = None

    def run() -> Any:
        nonlocal rebuild
        near, far = Side("cache", cache), Side("host", host)
        outward = _trip("offload", near, far, offload, layer)
        inward = _trip("restore", far, near, restore, layer)
        if overlap and (outward.routes or inward.routes):
            out = _overlapped(lambda args: _step(step, near, args), args, outward, inward)
        else:
            _execute.run(outward)
            out = _step(step, near, args)
            _execute.run(inward)
        traced, rebuild = split((near.result(), far.result(), out))
        return traced

    # A fork and its join must be in one program, also under a `vmap` or `shard_map` without `jit`.
    traced = jax.jit(run)() if overlap else run()
    return rebuild(traced)


def _trip(name: str, source: Side, target: Side, blocks: Blocks, layer: Layers) -> Trip:
    if blocks is None:  # `layer` need not suit a direction in which nothing moves.
        return checked(source, target, [], [], blocks=True, found=[])
    if not isinstance(blocks, tuple | list) or len(blocks) != 2:
        raise TypeError(f"{name} must be a pair (src_blocks, dst_blocks), got {blocks!r}")
    return trip(source, target, *blocks, blocks=True, layer=layer)


def _step(step: Callable[..., Any], near: Side, args: tuple[Any, ...]) -> Any:
    result = step(near.result(), *args)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step must return (cache, out), got {type(result).__name__}")
    members = Side("step's first result", result[0]).members
    before, after = ([(x.spec, x.num_blocks) for x in caches] for caches in (near.members, members))
    if before != after:
        raise TypeError(f"step must return a cache like its argument {near.members}, got {members}")
    near.members = members
    return result[1]


def _overlapped(step: Callable[[Any], Any], args: Any, outward: Trip, inward: Trip) -> Any:
    near, far = outward.source, outward.target
    layers = [route.layers for route in outward.routes + inward.routes]
    operands = near.members, far.members, outward.src, outward.dst, inward.src, inward.dst, layers
    mesh = mesh_of([jax.typeof(x) for x in jax.tree.leaves(operands)])
    background = not mesh or _never_resharded(mesh, outward, inward)

    # Indices alone would not tell `_own` of the mesh.
    with jax.sharding.use_abstract_mesh(mesh or jax.sharding.get_abstract_mesh()):
        leaving = [
            (
                _settled(route),
                _execute.read(outward, route),
                _own(_execute.destinations(outward, route)),
            )
            for route in _execute.calls(outward)
        ]
        arriving = list(map(_settled, _execute.calls(inward)))
        inward = inward._replace(src=_own(inward.src)) if arriving else inward
    for route, rows, dst in leaving:
        _execute.write(outward, route, rows, dst, background=background)
    received = [_execute.read(inward, route, background=background) for route in arriving]

    near.members, args, far.members, received = barrier(near.members, args, far.members, received)
    out = step(args)
    near.members, out, far.members, received = barrier(near.members, out, far.members, received)

    # Each join holds its fork's buffers. A restore's join reads what an offload's join returns, so
    # a join is dead code only if its fork is.
    for route, rows, dst in leaving:
        caches = far.take(route.pieces(1))[0]
        far.put(route.pieces(1), _copying.join(caches, (ByHead(rows), dst, route.layers[1])))
    if len(leaving) > 1:  # They may share a pool. JAX's barrier keeps all their joins, or none.
        far.members = jax.lax.optimization_barrier(far.members)
    for at, route in enumerate(arriving):
        kept = far.take(route.pieces(0))[0], inward.src, route.layers[0]
        received[at] = _copying.join(ByHead(received[at]), kept)

    near.members, out, far.members, received = barrier(near.members, out, far.members, received)
    for route, rows in zip(arriving, received):
        _execute.write(inward, route, rows, _execute.destinations(inward, route))
    return out


def _never_resharded(mesh: Any, *trips: Trip) -> bool:
    """Whether a fork's buffers are sure to reach its join. If XLA resharded one in between, it
    would read rows that are still on their way, or reuse the buffer under the move.
    """

    def alike(*caches: Cache) -> bool:
        return len({mesh_axes(x, jax.typeof(x.arrays[0]).sharding.spec) for x in caches}) == 1

    return bool(mesh.explicit_axes) and all(
        alike(*_execute.ends(x, link)) for x in trips for route in x.routes for link in route.links
    )


def _own(indices: jax.Array) -> jax.Array:
    """One buffer for a fork and its join, where XLA might gather or compute one for each."""
    return _copying.join(indices, ())


def _settled(route: Route) -> Route:
    return route._replace(layers=jax.tree.map(_own, route.layers))
