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
from jaxkv._moves.transfer import (
    Access,
    Caches,
    Group,
    Layers,
    Side,
    Target,
    Transfer,
    checked,
    prepare,
)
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
        if overlap and (offloads.groups or restores.groups):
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
        return checked(source, target, [], [], blocks=True, groups=[])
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
    outgoing, incoming = execute.staged_groups(offloads), execute.staged_groups(restores)
    layers = [x.layer for group in outgoing + incoming for x in group.reads + group.writes]
    indices = offloads.src, offloads.dst, restores.src, restores.dst, layers
    mesh = mesh_of(
        [jax.typeof(x) for x in jax.tree.leaves((device.members, pool.members, indices))]
    )
    background = not mesh or (
        _never_resharded(mesh, offloads, outgoing) and _never_resharded(mesh, restores, incoming)
    )

    # Indices alone would not tell `pin` of the mesh.
    with jax.sharding.use_abstract_mesh(mesh or jax.sharding.get_abstract_mesh()):
        outgoing = [x._replace(writes=_pin_layers(x.writes)) for x in outgoing]
        incoming = [x._replace(reads=_pin_layers(x.reads)) for x in incoming]
        sent = [
            (execute.read(offloads, x), primitives.pin(execute.destinations(offloads, x)))
            for x in outgoing
        ]
        restores = restores._replace(src=primitives.pin(restores.src)) if incoming else restores
    for group, (rows, dst) in zip(outgoing, sent):
        execute.write(offloads, group, rows, dst, background=background)
    received = [execute.read(restores, group, background=background) for group in incoming]

    def fence(values: Any) -> Any:
        """Orders all that made the caches, the rows and `values` before all that uses them."""
        nonlocal received
        state = barrier(device.members, values, pool.members, received)
        device.members, values, pool.members, received = state
        return values

    out = fence(step(fence(args)))

    # Each join holds its fork's buffers. A restore's join reads what an offload's join returns, so
    # a join is dead code only if its fork is.
    for group, (rows, dst) in zip(outgoing, sent):
        for slices, layer in group.writes:
            pool.put(slices, primitives.join(pool.take(slices)[0], (ByHead(rows), dst, layer)))
    if len(outgoing) > 1:  # They may share a pool. JAX's barrier keeps all their joins, or none.
        for alike in execute.alike_members(pool.members):
            pool.put(alike, jax.lax.optimization_barrier(pool.take(alike)[0]))
    for at, group in enumerate(incoming):
        kept = [(pool.take(slices)[0], layer) for slices, layer in group.reads]
        received[at] = primitives.join(ByHead(received[at]), (kept, restores.src))

    out = fence(out)
    for group, rows in zip(incoming, received):
        execute.write(restores, group, rows, execute.destinations(restores, group))
    return out


def _never_resharded(mesh: Any, transfer: Transfer, groups: list[Group]) -> bool:
    """Whether a fork's buffers are sure to reach its join.

    If XLA resharded one in between, it would read rows that are still on their way, or reuse the
    buffer under the move.
    """

    def split_alike(*caches: Cache) -> bool:
        return len({mesh_axes(x, jax.typeof(x.arrays[0]).sharding.spec) for x in caches}) == 1

    pairs = (pair for group in groups for pair in group.pairs())
    return bool(mesh.explicit_axes) and all(split_alike(*transfer.caches_of(x)) for x in pairs)


def _pin_layers(accesses: list[Access]) -> list[Access]:
    return [x._replace(layer=jax.tree.map(primitives.pin, x.layer)) for x in accesses]
