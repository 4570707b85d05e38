"""Times many calls inside one jitted program, with the device's queue kept full.

The calls are unrolled, so XLA replays them as one CUDA graph. The program is launched back to back,
which hides its dispatch behind the launch before. The time of a short run of launches is subtracted
from a long one's, which removes the start and the final wait. So a program must run for longer than
its dispatch takes, about 150 us: give short kernels more calls.
"""

import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from benchmarks.harness.data import on_gpu, size

State = TypeVar("State")
Output = TypeVar("Output")
Inputs = Sequence[tuple[Any, ...]]

SMALL_CALLS = 256
"""Calls in one program for kernels of a microsecond or two."""

_SHORT_SECONDS = 8e-3
_LONG_SECONDS = 0.1
"""A launch of this length is timed once."""
WARM_UPS = 3
"""The first launch compiles, and the second may compile again. The next records the CUDA graph."""


def time_updates(
    update: Callable[..., State], state: State, inputs: Inputs, *, calls: int | None = None
) -> tuple[float, State]:
    """Seconds per `state = update(state, *arguments)`, and the last state.

    Args:
        state: Donated. Use the returned one afterwards.
        inputs: Tuples of arguments (pytrees of arrays), taken in turn. An array that appears in
            several tuples is passed once.
        calls: Calls in the program; by default one for each of `inputs`.
    """
    arrays, rebuild = _distinct(inputs)
    count = max(size(calls or 0, tiny=min(calls or 0, 3)), len(inputs))

    def program(state: State, arrays: list[jax.Array]) -> State:
        sets = rebuild(arrays)
        for call in range(count):
            arguments = sets[call % len(sets)]
            if call >= len(sets):  # Stops XLA from reusing what it computed from them last time.
                state, arguments = jax.lax.optimization_barrier((state, arguments))
            state = update(state, *arguments)
        return state

    seconds, state = _time_program(jax.jit(program, donate_argnums=0), state, arrays)
    return seconds / count, state


def time_reads(read: Callable[..., Output], inputs: Inputs) -> tuple[float, list[Output]]:
    """Seconds per `read(*arguments)`, and the output for each of `inputs`.

    The program returns every output, so XLA can drop no call. The tuples must differ in at least
    one array, or it would merge their calls.
    """
    arrays, rebuild = _distinct(inputs)
    if len({tuple(map(id, jax.tree.leaves(arguments))) for arguments in inputs}) < len(inputs):
        raise ValueError("inputs: two tuples hold the same arrays; give each call its own indices")

    def program(_: list[Output], arrays: list[jax.Array]) -> list[Output]:
        return [read(*arguments) for arguments in rebuild(arrays)]

    # Each launch writes over the last one's outputs: a new address would make XLA patch its graph.
    shapes = jax.eval_shape(program, [], arrays)
    outputs = jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype), shapes)
    jitted = jax.jit(program, donate_argnums=0, keep_unused=True)
    seconds, outputs = _time_program(jitted, outputs, arrays)
    return seconds / len(inputs), outputs


def time_launches(launch: Callable[[], object], wait: Callable[[], object]) -> float:
    """Median seconds per asynchronous `launch()`, where `wait()` blocks until all are done."""

    def sample(launches: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        enqueued = time.perf_counter()
        wait()
        return time.perf_counter() - start, enqueued - start

    for _ in range(WARM_UPS if on_gpu() else 1):
        sample(1)
    seconds, _ = sample(1)
    if seconds > _LONG_SECONDS or not on_gpu():
        return seconds
    seconds, _ = sample(2)
    # Fewer than the 32 programs in flight at which JAX blocks the caller.
    launches = min(max(round(4 * _SHORT_SECONDS / seconds), 2), 24)
    seconds, enqueueing = sample(launches)  # Also raises an idle card's clocks.
    if enqueueing > 0.95 * seconds:
        # Python shows a warning's text once, so each names its own time.
        took = f"{seconds / launches * 1e6:.1f} us a launch"
        warnings.warn(f"dispatch, not the device, took {took}: use more calls", stacklevel=2)
    few = max(round(launches * _SHORT_SECONDS / seconds), 1)
    return statistics.median(sample(4 * few)[0] - sample(few)[0] for _ in range(3)) / (3 * few)


def time_blocking(call: Callable[[], object], repeats: int = 3) -> float:
    """Median seconds per `call()`, after one to warm up, for slow work that waits for itself."""
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=repeats))


def _time_program(
    program: Callable[..., State], state: State, arrays: list[jax.Array]
) -> tuple[float, State]:
    state = jax.tree.map(_committed, state)

    def launch() -> None:
        nonlocal state
        state = program(state, arrays)

    seconds = time_launches(launch, lambda: jax.block_until_ready(state))
    return seconds, state


def _as_array(leaf: Any) -> jax.Array:
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _committed(leaf: Any) -> jax.Array:
    """Tied to its device, as a program's results are. Otherwise `jit` compiles again for those."""
    array = _as_array(leaf)
    return array if array.committed else jax.device_put(array, array.sharding)


def _distinct(inputs: Inputs) -> tuple[list[jax.Array], Callable[[list[jax.Array]], Inputs]]:
    """The distinct arrays in `inputs`, and a function that puts stand-ins back in their places."""
    leaves, tree = jax.tree.flatten(list(inputs))
    distinct = {id(leaf): leaf for leaf in leaves}
    places = [list(distinct).index(id(leaf)) for leaf in leaves]
    arrays = [_as_array(x) for x in distinct.values()]
    return arrays, lambda stand_ins: jax.tree.unflatten(tree, [stand_ins[at] for at in places])
