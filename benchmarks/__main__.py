"""The command line: measures the chosen rows and prints each as it comes."""

import argparse
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# JAX would otherwise take three quarters of the card, and PyTorch shares it when rivals are timed.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")

import jax

from benchmarks import SUBJECTS, report
from benchmarks.baselines import libraries, sglang
from benchmarks.harness.data import on_gpu


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measures jaxkv beside the hardware's ceilings and its rivals. "
        "Exits with 1 if a row fails or gives a wrong result; a missed target is only reported.",
    )
    parser.add_argument(
        "subjects", nargs="*", metavar="SUBJECT", help=f"{', '.join(SUBJECTS)} (default: all)"
    )
    parser.add_argument(
        "--match",
        action="append",
        metavar="TEXT",
        help="only rows whose name holds TEXT, in any case; may be repeated",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument(
        "--sglang", type=Path, metavar="DIR", help="the output of benchmarks.baselines.sglang.build"
    )
    parser.add_argument(
        "--rivals",
        type=Path,
        metavar="DIR",
        help="FlashAttention-3, FlashMLA, DeepGEMM and SGLang's top-k, or some of them; "
        "see benchmarks/baselines/libraries.py",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.subjects if name not in SUBJECTS]:
        parser.error(f"unknown subject {unknown[0]!r}; choose from {', '.join(SUBJECTS)}")
    if arguments.sglang and not any(arguments.sglang.glob("*.so")):
        parser.error(
            f"no kernels in {arguments.sglang}; run python -m benchmarks.baselines.sglang.build"
        )
    if arguments.rivals and not any((arguments.rivals / x).exists() for x in libraries.NAMES):
        parser.error(f"{arguments.rivals} holds none of {', '.join(libraries.NAMES)}")
    return arguments


def measure(subject: str, patterns: list[str]) -> Iterator[dict[str, Any]]:
    """Prints and yields a record for each matching row. One that fails does not stop the rest."""
    for row in importlib.import_module(f"benchmarks.{SUBJECTS[subject].module}").run():
        if not any(pattern.lower() in row.work.lower() for pattern in patterns):
            continue
        record: dict[str, Any] = {"subject": subject, "work": row.work}
        start = time.perf_counter()
        try:
            result = row.measure()
            record["result"], line = result.to_json(), str(result)
        except Exception as error:
            traceback.print_exc(limit=-4)
            record["error"] = line = f"FAILED with {type(error).__name__}"
        print(f"{row.work}: {line} [took {time.perf_counter() - start:.1f} s]", flush=True)
        yield record


def main() -> int:
    arguments = parse_arguments()
    sglang.use(arguments.sglang)
    libraries.use(arguments.rivals)
    device = jax.devices()[0].device_kind
    print(f"{device}, JAX {jax.__version__}. (1.2x) means jaxkv has 1.2 times that speed.")
    if not on_gpu():
        print("No GPU: only block_pool's times mean anything. The rest is checked at tiny sizes.")

    rows: list[dict[str, Any]] = []
    for subject in arguments.subjects or SUBJECTS:
        for record in measure(subject, arguments.match or [""]):
            rows.append(record)
            if arguments.json:  # After every row, so that an interrupted run keeps its results.
                run = {"device": device, "jax": jax.__version__, "rows": rows}
                arguments.json.write_text(json.dumps(run, indent=1) + "\n")
    if not rows:
        sys.exit(f"no row's name holds any of {arguments.match}")
    if sweep := report.by_subject(rows).get("sweep"):
        print("", *report.worst_shares(sweep), sep="\n")
    return 0 if all("result" in row and row["result"]["correct"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
