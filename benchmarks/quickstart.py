"""Runs the quickstart as a user does, and reports what it learned and what that cost.

    python benchmarks/quickstart.py [SEED]...

Memory is the peak of the summed resident sizes of all processes, so shared pages count more than once. The
exported model is scored again with nothing of tokenwire's: transformers' own template and `generate`.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil


def run(seed: int, out: Path) -> tuple[float, float]:
    """Seconds, and GiB at the peak."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "tokenwire.cli", "run", "quickstart", f"--set=seed={seed}", f"--out={out}"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [launcher, *launcher.children(recursive=True)]))
            time.sleep(0.1)
        if launcher.returncode:
            sys.exit(f"seed {seed} exited with {launcher.returncode}")
    return time.perf_counter() - started, peak / 2**30


def rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def score_in_transformers(out: Path) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tasks = [row for row in rows(out / "samples.jsonl") if row["split"] == "eval" and row["step"] == 0]
    tokenizer: Any = AutoTokenizer.from_pretrained(out / "model", padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(out / "model")
    prompts = [task["prompt"] for task in tasks]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)[:, inputs["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(ids, skip_special_tokens=True)
    return fmean(reply.strip() == task["answer"] for reply, task in zip(replies, tasks, strict=True))


def main(seeds: list[int]) -> None:
    print("| seed | before | after | in transformers | seconds | GiB | worst mismatch_kl | rollout + train + push |")
    print("|---" * 8 + "|")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch)
            seconds, memory = run(seed, out)
            before, after = (row["reward"] for row in rows(out / "eval.jsonl"))
            steps = rows(out / "metrics.jsonl")
            parts = (fmean(row[f"{part}_seconds"] for row in steps) for part in ("rollout", "train", "push"))
            print(
                f"| {seed} | {before:.3f} | {after:.3f} | {score_in_transformers(out):.3f} | {seconds:.0f} "
                f"| {memory:.1f} | {max(row['mismatch_kl'] for row in steps):.0e} "
                f"| {' + '.join(f'{part:.1f}' for part in parts)} s |",
                flush=True,
            )


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0])
