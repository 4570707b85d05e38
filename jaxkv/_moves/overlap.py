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
from jaxkv._moves import execute, primitives
from jaxkv._moves.transfer import Caches, Launch, Layers, Side, Target, Transfer, checked, prepare
from jaxkv._xla import checks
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
    overlap = checks.tracing()
    rebuild: Any = None

    def run() -> Any:
        nonlocal rebuild
        device, pool = Side("cache", cache), Side("host", host)
        offloads = _prepare("offload", device, pool, offload, layer)
        restores = _prepare("restore", pool, device, restore, layer)
        if overlap and (offloads.launches or restores.launches):
            out = _overlapped(lambda args: _step(step, device, args), args, offloads, restores)
        else:
            execute.run(offloads)
            out = _step(step, device, args)
            execute.run(restores)
        traced, rebuild = split((device.result(), pool.result(), out))
        return traced

    # A fork and its join must be in one program, also under a `vmap` or `shard_map` without `jit`.
    traced = jax.jit(run)() if overlap else run()
    return rebuild(traced)


def _prepare(name: str, source: Side, target: Side, blocks: Blocks, layer: Layers) -> Transfer:
    if blocks is None:  # `layer` need not suit a direction in which nothing moves.
        return checked(source, target, [], [], blocks=True, found=[])
    if not isinstance(blocks, tuple | list) or len(blocks) != 2:
        raise TypeError(f"{name} must be a pair (src_blocks, dst_blocks), got {blocks!r}")
    return prepare(source, target, *blocks, blocks=True, layer=layer)


def _step(step: Callable[..., Any], device: Side, args: tuple[Any, ...]) -> Any:
    result = step(device.result(), *args)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step must return (cache, out), got {type(result).__name__}")
    members = Side("step's first result", result[0]).members
    before, after = (
        [(x.spec, x.num_blocks) for x in caches] for caches in (device.members, members)
    )
    if before != after:
        raise TypeError(
            f"step must return a cache like its argument {device.members}, got {members}"
        )
    device.members = members
    return result[1]


def _overlapped(
    step: Callable[[Any], Any], args: Any, offloads: Transfer, restores: Transfer
) -> Any:
    device, pool = offloads.source, offloads.target
    layers = [launch.layers for launch in offloads.launches + restores.launches]
    operands = (
        device.members,
        pool.members,
        offloads.src,
        offloads.dst,
        restores.src,
        restores.dst,
        layers,
    )
    mesh = mesh_of([jax.typeof(x) for x in jax.tree.leaves(operands)])
    background = not mesh or _never_resharded(mesh, offloads, restores)

    # Indices alone would not tell `primitives.pin` of the mesh.
    with jax.sharding.use_abstract_mesh(mesh or jax.sharding.get_abstract_mesh()):
        leaving = [
            (
                _with_pinned_layers(launch),
                execute.read(offloads, launch),
                primitives.pin(execute.destinations(offloads, launch)),
            )
            for launch in execute.calls(offloads)
        ]
        arriving = list(map(_with_pinned_layers, execute.calls(restores)))
        restores = restores._replace(src=primitives.pin(restores.src)) if arriving else restores
    for launch, rows, dst in leaving:
        execute.write(offloads, launch, rows, dst, background=background)
    received = [execute.read(restores, launch, background=background) for launch in arriving]

    device.members, args, pool.members, received = barrier(
        device.members, args, pool.members, received
    )
    out = step(args)
    device.members, out, pool.members, received = barrier(
        device.members, out, pool.members, received
    )

    # Each join holds its fork's buffers. A restore's join reads what an offload's join returns, so
    # a join is dead code only if its fork is.
    for launch, rows, dst in leaving:
        caches = pool.take(launch.slices(1))[0]
        pool.put(launch.slices(1), primitives.join(caches, (ByHead(rows), dst, launch.layers[1])))
    if len(leaving) > 1:  # They may share a pool. JAX's barrier keeps all their joins, or none.
        pool.members = jax.lax.optimization_barrier(pool.members)
    for at, launch in enumerate(arriving):
        kept = pool.take(launch.slices(0))[0], restores.src, launch.layers[0]
        received[at] = primitives.join(ByHead(received[at]), kept)

    device.members, out, pool.members, received = barrier(
        device.members, out, pool.members, received
    )
    for launch, rows in zip(arriving, received):
        execute.write(restores, launch, rows, execute.destinations(restores, launch))
    return out


def _never_resharded(mesh: Any, *transfers: Transfer) -> bool:
    """Whether a fork's buffers are sure to reach its join. If XLA resharded one in between, it
    would read rows that are still on their way, or reuse the buffer under the move.
    """

    def alike(*caches: Cache) -> bool:
        return len({mesh_axes(x, jax.typeof(x.arrays[0]).sharding.spec) for x in caches}) == 1

    return bool(mesh.explicit_axes) and all(
        alike(*execute.caches_of(x, pair))
        for x in transfers
        for launch in x.launches
        for pair in launch.pairs
    )


def _with_pinned_layers(launch: Launch) -> Launch:
    return launch._replace(layers=jax.tree.map(primitives.pin, launch.layers))
