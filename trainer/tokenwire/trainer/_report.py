"""What a run tells: lines in its folder's files, and short ones on the terminal."""

import time
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tokenwire.clients import Push
from tokenwire.rollouts._collector import Batch, Evaluation
from tokenwire.rollouts._trace import Trace
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._learner import Update

_SAMPLES_SHOWN = 3


def say(line: str) -> None:
    print(line, flush=True)


class Reporter:
    def __init__(self, folder: RunFolder, steps: int) -> None:
        self._folder = folder
        self._steps = steps
        self._first_score: dict[str, float] = {}
        self._seconds: dict[str, float] = {}
        self._mark = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charge the time since the last lap or evaluation to this part of the step."""
        now = time.perf_counter()
        self._seconds[f"{part}_seconds"], self._mark = now - self._mark, now

    def step(self, batch: Batch, update: Update, pushes: list[Push]) -> None:
        traces, seconds = batch.traces, sum(self._seconds.values())
        reward, flat = fmean(trace.reward for trace in traces), sum(group.flat for group in batch.groups)
        row = {
            "step": batch.step,
            "reward": reward,
            "policy_version": batch.policy_version,
            **asdict(update),
            "flat_groups": flat,
            "truncated": fmean(trace.completion.finish_reason == "length" for trace in traces),
            "completion_tokens": sum(len(trace.completion.completion_ids) for trace in traces),
            "seconds": seconds,
            **self._seconds,
            "push_bytes": sum(push.bytes for push in pushes),
            "pause_seconds": max((push.pause_seconds for push in pushes), default=0.0),
            "replicas": len(pushes),
        }
        self._folder.append("metrics.jsonl", [row])
        self._folder.append(
            "samples.jsonl",
            (
                _readable(batch.step, "train", trace) | {"group": index, "advantage": advantage}
                for index, group in enumerate(batch.groups)
                for trace, advantage in zip(group.traces, group.advantages, strict=True)
            ),
        )
        say(
            f"step {batch.step:>{len(str(self._steps))}}/{self._steps}  reward {reward:.2f}  loss {update.loss:+.4f}  "
            f"flat groups {flat}/{len(batch.groups)}  mismatch {update.mismatch_kl:.0e}  {seconds:.1f} s"
        )

    def evaluations(self, evaluations: list[Evaluation]) -> None:
        for each in evaluations:
            row = {"step": each.step, "env": each.env, "reward": each.reward, "stderr": each.stderr}
            baseline = each.baseline.reward if each.baseline else None
            self._folder.append("eval.jsonl", [row | {"n": len(each.traces), "baseline": baseline}])
            self._folder.append("samples.jsonl", (_readable(each.step, "eval", trace) for trace in each.traces))
            self._show(each)
        self._mark = time.perf_counter()

    def _show(self, evaluation: Evaluation) -> None:
        traces, baseline = evaluation.traces, evaluation.baseline
        before = self._first_score.setdefault(evaluation.env, evaluation.reward)
        when = f"after training: {before:.2f} ->" if evaluation.step else "before training:"
        beside = f"; baseline {baseline.reward:.2f}, {baseline.name}" if baseline else ""
        say(
            f"held-out {evaluation.env} {when} {evaluation.reward:.2f} +/- {evaluation.stderr:.2f} "
            f"({len(traces)} prompts{beside})"
        )
        for trace in traces[:: max(1, len(traces) // _SAMPLES_SHOWN)][:_SAMPLES_SHOWN]:
            # As repr, so that a model's output cannot send control codes to the terminal.
            asked, said = trace.task.prompt[-1]["content"], trace.completion.message.content
            say(f"  {asked!r:.60} -> {said!r:.60}  reward {trace.reward:g}")


def _readable(step: int, split: str, trace: Trace) -> dict[str, Any]:
    return {
        "step": step,
        "split": split,
        "env": trace.env,
        "reward": trace.reward,
        "prompt": trace.task.prompt,
        "completion": trace.completion.message.model_dump(mode="json", exclude_defaults=True),
        "answer": trace.task.answer,
        "finish_reason": trace.completion.finish_reason,
    }
