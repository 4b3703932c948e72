"""Runs the quickstart, or another recipe for `reverse`, as a user does, and reports what it learned and what that cost.

    python benchmarks/quickstart.py [RECIPE] [SEED]...

Memory is the peak of the summed resident sizes of all processes, so shared pages count more than once. The
exported model is scored again with nothing of tokenwire's: transformers' own template and `generate`.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil


def peak_memory(command: list[str], **environment: str) -> float:
    """Runs the command. In GiB."""
    peak = 0
    with psutil.Popen(command, stdout=sys.stderr, env=os.environ | environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]  # slow, so only once a second
                for _ in range(10):
                    time.sleep(0.1)
                    peak = max(peak, sum(each.memory_info().rss for each in family))
        if process.returncode:
            sys.exit(f"this exited with {process.returncode}: {' '.join(command)}")
    return peak / 2**30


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


def main(recipe: str, seeds: list[int]) -> None:
    print("| seed | before | after | in transformers | seconds | GiB | worst mismatch_kl | mean step | push, MB |")
    print("|---" * 9 + "|")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch)
            command, started = ["run", recipe, f"--set=seed={seed}", f"--out={out}"], time.perf_counter()
            memory = peak_memory([sys.executable, "-m", "tokenwire.cli", *command])
            seconds = time.perf_counter() - started
            before, after = (row["reward"] for row in rows(out / "eval.jsonl"))
            steps = rows(out / "metrics.jsonl")
            parts = (fmean(row[f"{part}_seconds"] for row in steps) for part in ("rollout", "train", "push"))
            print(
                f"| {seed} | {before:.3f} | {after:.3f} | {score_in_transformers(out):.3f} | {seconds:.0f} "
                f"| {memory:.1f} | {max(row['mismatch_kl'] for row in steps):.0e} "
                f"| {' + '.join(f'{part:.1f}' for part in parts)} s "
                f"| {max(row['push_bytes'] for row in steps) / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    named = [each for each in sys.argv[1:] if not each.isdecimal()]
    main(named[0] if named else "quickstart", [int(each) for each in sys.argv[1:] if each.isdecimal()] or [0])
