"""One chart of every measured row: its share of the ceiling, and its speed beside each rival."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from benchmarks.harness.results import (
    CEILING,
    COMPETITORS,
    CUDNN,
    DEEP_GEMM,
    FLASH_2,
    FLASH_3,
    FLASH_MLA,
    SGLANG,
    XLA,
    Result,
)

Groups = Mapping[str, Sequence[Result]]

_RED = "#c62828"
_RIVALS = {
    XLA: ("plain JAX", "#1565c0", "o"),
    SGLANG: (SGLANG, "#e08a00", "D"),
    CUDNN: (CUDNN, "#2e7d32", "s"),
    FLASH_3: (FLASH_3, "#6a1b9a", "^"),
    FLASH_2: (FLASH_2, "#00838f", "v"),
    FLASH_MLA: (FLASH_MLA, "#ad1457", "P"),
    DEEP_GEMM: ("DeepGEMM", "#5d4037", "X"),
}


def draw(groups: Groups, machine: str, path: Path) -> None:
    """A line for each group of results, and on it a mark for each correct result."""
    groups = {
        title: [result for result in results if result.correct]
        for title, results in groups.items()
        if any(result.speed(name) for result in results for name in (CEILING, *COMPETITORS))
    }
    figure = Figure(figsize=(11, 1.6 + 0.45 * len(groups)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
    _draw_shares(left, groups)
    _draw_speeds(right, groups)
    left.set_yticks(range(len(groups)), list(groups))
    left.set_ylim(len(groups) - 0.5, -0.5)
    for axes in (left, right):
        for line in range(0, len(groups), 2):
            axes.axhspan(line - 0.5, line + 0.5, color="black", alpha=0.035, linewidth=0)
        axes.axvline(1, color="black", linewidth=0.8, zorder=1)
        axes.grid(axis="x", alpha=0.25)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    right.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.05),
        ncols=4,
        frameon=False,
        columnspacing=0.8,
        handletextpad=0.1,
    )
    figure.suptitle(f"jaxkv on {machine}. Each mark is one benchmark.", fontsize=10)
    with matplotlib.rc_context({"svg.hashsalt": "jaxkv"}):  # The same results give the same file.
        figure.savefig(path, dpi=130, metadata={"Date": None})


def _draw_shares(axes: Axes, groups: Groups) -> None:
    _scatter(axes, _points(groups, CEILING), CEILING, "#37474f", "o")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Share of the memory or link ceiling", fontweight="bold", fontsize=11)


def _draw_speeds(axes: Axes, groups: Groups) -> None:
    for name, style in _RIVALS.items():
        _scatter(axes, _points(groups, name), *style)
    axes.set_xscale("log")
    low, high = min(axes.get_xlim()[0], 0.45), max(axes.get_xlim()[1], 2.2)
    ticks = [tick for tick in (0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(low, high)
    axes.axvspan(low, 1, color=_RED, alpha=0.1, linewidth=0)
    axes.set_title(
        "jaxkv's speed beside each rival (red zone: slower)", fontweight="bold", fontsize=11
    )


def _scatter(
    axes: Axes, points: Sequence[tuple[float, float]], label: str, color: str, marker: str
) -> None:
    if points:
        x, y = zip(*points, strict=True)
        axes.scatter(
            x, y, s=26, color=color, marker=marker, label=label, linewidths=0, alpha=0.85, zorder=2
        )


def _points(groups: Groups, rival: str) -> list[tuple[float, float]]:
    """Each speed beside that rival, and a height at which it hides no other on its line."""
    points: list[tuple[float, float]] = []
    for line, results in enumerate(groups.values()):
        speeds = [speed for result in results if (speed := result.speed(rival))]
        points += zip(speeds, line + np.linspace(-0.3, 0.3, len(speeds) + 2)[1:-1])
    return points
