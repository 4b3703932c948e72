"""The trainer on one GPU: its gradient, its update beside TRL's, a push and a whole step.

    python benchmarks/gpu.py [--size qwen3-0.6b|tiny] [--engine embedded|vllm] [--minutes 8]

The model has Qwen3-0.6B's shape and random weights, so nothing is downloaded. `--size tiny` also runs on a CPU.
TRL's rows need `trl`, and Liger's need `liger-kernel`.

Each part is a process of its own, with a share of the time. One that fails or runs over keeps the rows that it has, and
the exit code is then 1. So it is if the gradient is wrong.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

# In the order that they run, each with its share of the time. What one leaves goes to the later ones.
PARTS = {"update": 3.5, "gradient": 1.5, "whole_step": 3, "trl": 5, "padded": 1.5}
_SPARE_SECONDS = 10


def run_part(part: str, options: argparse.Namespace, seconds: float) -> tuple[list[dict[str, Any]], str | None]:
    """Its rows, and what went wrong if anything did."""
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(__file__).with_name("gpu_parts.py")
        command = [sys.executable, str(script), part, options.size, options.engine, scratch]
        with subprocess.Popen(command, stdout=sys.stderr, start_new_session=True) as process:
            try:
                code = process.wait(seconds)
                problem = f"exited with {code}" if code else None
            except subprocess.TimeoutExpired:
                problem = f"was stopped after {seconds:.0f} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        path = Path(scratch, "rows.jsonl")
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines], problem


def print_table(rates: list[dict[str, Any]]) -> None:
    workloads = list(dict.fromkeys(row["workload"] for row in rates))
    cells = {(row["trainer"], row["workload"]): row for row in rates}
    print("\n| |" + "".join(f" `{workload}`, tokens/s | GiB |" for workload in workloads))
    print("|---" * (1 + 2 * len(workloads)) + "|")
    for trainer in dict.fromkeys(row["trainer"] for row in rates):
        print(f"| {trainer} |" + "".join(describe(cells.get((trainer, workload))) for workload in workloads))
    print()
    for workload in workloads:
        ours = cells.get(("tokenwire, defaults", workload))
        theirs = [row for row in rates if row["trainer"].startswith("TRL") and row["workload"] == workload]
        best = max(theirs, key=lambda row: row["rate"], default=None)
        if ours and best and best["rate"]:
            print(f"`{workload}`: {ours['rate'] / best['rate']:.2f} times the best of TRL's rows ({best['trainer']}).")


def describe(row: dict[str, Any] | None) -> str:
    if row is None:
        return " | |"
    if not row["rate"]:
        return " out of memory | |"
    memory = "" if row["gib"] is None else f"{row['gib']:.1f} "
    return f" {row['rate']:,.0f} | {memory}|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=["qwen3-0.6b", "tiny"], default="qwen3-0.6b")
    parser.add_argument("--engine", choices=["embedded", "vllm"], default="embedded", help="of the whole step")
    parser.add_argument("--minutes", type=float, default=8)
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes - _SPARE_SECONDS
    rates = []
    failed = False
    for index, (part, share) in enumerate(PARTS.items()):
        seconds = (deadline - time.monotonic()) * share / sum(list(PARTS.values())[index:])
        rows, problem = run_part(part, options, seconds)
        rates += [row for row in rows if "rate" in row]
        for row in rows:
            if "note" in row:
                print(row["note"], flush=True)
        if problem:
            print(f"The part `{part}` {problem}.", flush=True)
            failed = True
        if any(row.get("fatal") for row in rows):
            sys.exit(2)
    print_table(rates)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
