"""Turns the output of `python -m benchmarks --json` into Markdown tables and a chart."""

import argparse
import json
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import SUBJECTS
from benchmarks.harness.results import CEILING, COMPETITORS, XLA, Result, duration

_START, _END = "<!-- results -->", "<!-- end of results -->"


class Run(NamedTuple):
    """Results by subject, then by work; None for a row that failed."""

    machine: str
    subjects: dict[str, dict[str, Result | None]]

    def results(self, subject: str) -> list[Result]:
        return [result for result in self.subjects[subject].values() if result]


def read(paths: Sequence[Path]) -> Run:
    """The runs as one, a later file's row replacing an earlier one's."""
    runs = [json.loads(path.read_text()) for path in paths]
    machines = sorted({f"{run['device']}, JAX {run['jax']}" for run in runs})
    if len(machines) > 1:
        raise ValueError(f"expected runs from one kind of machine, got {' and '.join(machines)}")
    return Run(machines[0], by_subject(row for run in runs for row in run["rows"]))


def by_subject(records: Iterable[dict[str, Any]]) -> dict[str, dict[str, Result | None]]:
    subjects: dict[str, dict[str, Result | None]] = {subject: {} for subject in SUBJECTS}
    for record in records:
        result = Result.from_json(record["result"]) if "result" in record else None
        subjects[record["subject"]][record["work"]] = result
    return {subject: rows for subject, rows in subjects.items() if rows}


def markdown(run: Run) -> str:
    lines = [
        f"{run.machine}. Times are per call. Beside a rival's time, 2.00x means that "
        "jaxkv is twice as fast; losses are in bold."
    ]
    for subject, rows in run.subjects.items():
        table = worst_shares if subject == "sweep" else _table
        lines += ["", f"### {SUBJECTS[subject].title}", "", *table(rows)]
    return "\n".join(lines)


def worst_shares(rows: dict[str, Result | None]) -> Iterator[str]:
    """A line for each operation of the sweep, whose rows are named "operation: shape"."""
    operations: dict[str, dict[str, Result | None]] = {}
    for work, result in rows.items():
        operation, shape = work.split(": ")
        operations.setdefault(operation, {})[shape] = result
    yield "| Operation | Shapes | Median share of the ceiling | Worst | With `SlowPathWarning` |"
    yield "|---" * 5 + "|"
    for operation, shapes in operations.items():
        good = {shape: x for shape, x in shapes.items() if x and x.correct}
        shares = sorted((x.speed(CEILING) or 0, shape) for shape, x in good.items())
        fast = [(share, shape) for share, shape in shares if share and not good[shape].slow_path]
        slow = [share for share, shape in shares if good[shape].slow_path]
        worst = [f"**failed** ({shape})" for shape in shapes if shape not in good]
        worst += [f"{share:.0%} ({shape})" for share, shape in fast[:3]]
        median = f"{statistics.median(share for share, _ in fast):.0%}" if fast else ""
        warned = f"{len(slow)}, at {slow[0]:.0%} to {slow[-1]:.0%}" if slow else ""
        yield f"| {operation} | {len(shapes)} | {median} | {'; '.join(worst)} | {warned} |"


def _table(rows: dict[str, Result | None]) -> Iterator[str]:
    cells = [{"Work": work, **_cells(result)} for work, result in rows.items()]
    columns = ["Work", "Time", "Rate", "Of ceiling", "Plain JAX", "Beside"]
    columns = [column for column in columns if any(row.get(column) for row in cells)]
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    for row in cells:
        yield f"| {' | '.join(row.get(column, '') for column in columns)} |"


def _cells(result: Result | None) -> dict[str, str]:
    if result is None or not result.correct:
        return {"Time": "**failed**" if result is None else "**wrong result**"}
    share = result.speed(CEILING)
    others = [name for name, time in result.rivals.items() if time and name not in (CEILING, XLA)]
    others = [name for name in others if not re.fullmatch(r"\d+ us", name)]  # a mere target
    return {
        "Time": duration(result.seconds),
        "Rate": result.rate,
        "Of ceiling": f"{share:.1%}" if share else "",
        "Plain JAX": _rival(result, XLA),
        "Beside": "; ".join(f"{name}: {_rival(result, name)}" for name in others),
    }


def _rival(result: Result, name: str) -> str:
    theirs = result.rivals.get(name)
    if theirs is None:
        return ""
    text = f"{duration(theirs)} ({theirs / result.seconds:.2f}x)"
    return f"**{text}**" if name in COMPETITORS and theirs < result.seconds else text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="later files' rows replace earlier")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG to draw; needs matplotlib")
    parser.add_argument(
        "--page", type=Path, help=f"put the tables between this file's {_START} and {_END}"
    )
    arguments = parser.parse_args()
    try:
        run = read(arguments.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if arguments.page:
        before, _, rest = arguments.page.read_text().partition(_START)
        _, found, after = rest.partition(_END)
        if not found:
            parser.error(f"{arguments.page} needs the lines {_START} and {_END}")
        arguments.page.write_text(f"{before}{_START}\n\n{markdown(run)}\n\n{_END}{after}")
    else:
        print(markdown(run))
    if arguments.chart:
        from benchmarks.harness.chart import draw

        draw(
            {SUBJECTS[name].title: run.results(name) for name in run.subjects},
            run.machine,
            arguments.chart,
        )


if __name__ == "__main__":
    main()
