"""The benchmarks' logic, at tiny sizes on the CPU. Nothing here asserts a time."""

import functools
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import SUBJECTS, report
from benchmarks.harness import timing
from benchmarks.harness.data import normal, worst_error
from benchmarks.harness.results import CEILING, SGLANG, XLA, Result, as_fast, within
from benchmarks.suites.serving.engine import Run, agreement

ROOT = Path(__file__).parents[2]


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "JAX_PLATFORMS": "cpu", "JAXKV_BENCHMARK_BLOCKS": "11000"},
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(
    jax.__version__ == "0.10.0", reason="its CPU back end cannot donate pinned arrays"
)
def test_every_subject_measures_correct_rows(tmp_path):
    results = tmp_path / "results.json"
    done = command("benchmarks", "--json", results)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(results.read_text())["rows"]
    assert {row["subject"] for row in rows} == set(SUBJECTS)
    assert all(row["result"]["correct"] for row in rows)
    table = report.markdown(report.read([results]))
    assert all(f"| {row['work'].split(':')[0]} |" in table for row in rows)
    assert table.endswith(done.stdout[done.stdout.index("| Operation |") : -1])


@pytest.fixture
def clock(monkeypatch):
    """Has the timer take samples as on a GPU, from a simulated clock."""
    clock = SimpleNamespace(host=0.0, device=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    return clock


@pytest.mark.parametrize("steady", [4e-4, 0.02, 0.3])
@pytest.mark.parametrize("extras", [[2, 0.015], [2, 2, 0.015], [2, 0.05, 0.2]], ids=str)
def test_compiling_and_recording_are_not_timed(clock, extras, steady):
    """The first launches take `extras` more seconds."""
    extras = iter(extras)

    def launch():
        clock.host += next(extras, 0)
        clock.device = max(clock.device, clock.host) + steady

    def wait():
        clock.host = clock.device

    assert timing.time_launches(launch, wait) == pytest.approx(steady)


def test_every_time_that_dispatch_sets_gets_a_warning(clock):
    def dispatch(seconds):
        clock.host += seconds

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for seconds in (2e-4, 3e-4):
            timing.time_launches(functools.partial(dispatch, seconds), lambda: None)
    assert [str(x.message).split()[5] for x in caught] == ["200.0", "300.0"]


@pytest.mark.parametrize("zeros", [jnp.zeros, np.zeros])
def test_a_timed_program_compiles_once(caplog, zeros):
    committed = jax.device_put(jnp.ones(3), jax.devices()[0])
    state = zeros(3, np.float32)
    with jax.log_compiles():
        timing.time_updates(jnp.add, state, [(committed,)])
    assert caplog.text.count("Compiling jit(program)") == 1


def test_targets_compare_speeds_and_times():
    result = Result(2.0, True, rivals={CEILING: 1.8, XLA: 3.0, SGLANG: None})
    assert result.meets(as_fast(CEILING, 0.9)) and not result.meets(as_fast(CEILING, 0.95))
    assert result.meets(within(CEILING, 1.2)) and not result.meets(within(CEILING, 1.1))
    assert result.meets(as_fast(SGLANG, 1)) is None


def test_report_shows_losses_and_failures(tmp_path):
    def row(work, correct):
        result = Result(2e-3, correct, 10**9, {XLA: 1e-3}, [as_fast(XLA, 1.7)])
        return {"subject": "plain", "work": work, "result": result.to_json()}

    rows = [row("slow", True), row("wrong", False), {"subject": "plain", "work": "broken"}]
    results = tmp_path / "results.json"
    results.write_text(json.dumps({"device": "card", "jax": "1", "rows": rows}))
    table = report.markdown(report.read([results]))
    assert "| slow | 2.00 ms | 500 GB/s | **1.00 ms (0.50x)** |\n" in table
    assert "| wrong | **wrong result** |" in table
    assert "| broken | **failed** |" in table


def test_the_sweep_reports_the_worst_shapes_apart_from_those_that_warn():
    def result(share, correct=True, **fields):
        return Result.from_json(Result(1, correct, rivals={CEILING: share}, **fields).to_json())

    shares = {"a": 0.9, "b": 0.2, "c": 0.8, "d": 0.5, "e": 0.7}
    rows = {f"Decodes: {shape}": result(share) for shape, share in shares.items()}
    rows |= {"Decodes: f": result(0.1, slow_path=True), "Decodes: g": result(0.15, slow_path=True)}
    rows |= {"Load: a": result(1, correct=False), "Load: b": None, "Load: c": result(0.6)}
    assert list(report.worst_shares(rows))[2:] == [
        "| Decodes | 7 | 70% | 20% (b); 50% (d); 70% (e) | 2, at 10% to 15% |",
        "| Load | 3 | 60% | **failed** (a); **failed** (b); 60% (c) |  |",
    ]


def test_a_rate_of_tokens_reaches_the_report():
    result = Result.from_json(Result(2.0, True, tokens=5000).to_json())
    assert "| 2,500 tokens/s |" in report.markdown(report.Run("card", {"serving": {"x": result}}))


def test_serving_counts_choices_until_answers_part():
    ours, theirs = Run(1, 1, [[1, 2, 3, 4], [5, 6]]), Run(1, 1, [[1, 2, 9, 4], [5, 6]])
    assert agreement(ours, theirs) == 4 / 5


def test_reads_that_xla_would_merge_are_refused():
    x = jnp.ones(4)
    with pytest.raises(ValueError, match="same arrays"):
        timing.time_reads(jnp.negative, [(x,), (x,)])


def test_the_check_sees_one_missing_token():
    tokens = normal((4096, 8, 16))
    assert np.std(np.asarray(tokens, np.float32)) == pytest.approx(1, abs=0.02)
    assert worst_error(tokens, tokens) == 0
    assert worst_error(tokens.at[7].set(0), tokens) == 1
