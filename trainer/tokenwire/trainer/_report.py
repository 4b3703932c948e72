"""What a run tells: lines in its folder's files, and short ones on the terminal."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from pydantic_core import to_jsonable_python

from tokenwire.clients import Push
from tokenwire.rollouts._results import Batch, Comparison, Evaluation, mean_metrics, mean_reward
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
        self._first_score = {row["env"]: row["reward"] for row in folder.read("eval.jsonl") if not row["step"]}
        self._explained: set[tuple[str, str]] = set()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._seconds = dict.fromkeys(("rollout_seconds", "train_seconds", "push_seconds"), 0.0)
        self._mark = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charge the time since the last lap or evaluation to this part of the step."""
        now = time.perf_counter()
        self._seconds[f"{part}_seconds"], self._mark = now - self._mark, now

    def step(self, batch: Batch, update: Update, pushes: list[Push]) -> None:
        traces, seconds = batch.traces, sum(self._seconds.values())
        reward, flat = mean_reward(traces), sum(group.flat for group in batch.groups)
        dropped = Counter(trace.failure.cause for trace in traces if trace.failure)
        by_env = {group.env: [trace for trace in traces if trace.env == group.env] for group in batch.groups}
        gaps = [
            sample.sampler_logprobs[t] - sample.reference_logprobs[t]
            for sample in batch.samples
            for t, weight in enumerate(sample.ref_kl_weights)
            if weight
        ]
        row = {
            "step": batch.step,
            "reward": reward,
            "policy_version": batch.policy_version,
            "staleness": batch.step - 1 - batch.policy_version,
            **asdict(update),
            "teacher_kl": fmean(gaps) if gaps else None,
            "groups": len(batch.groups),
            "flat_groups": flat,
            "dropped": dropped,
            "envs": {env: {"reward": mean_reward(own), "metrics": mean_metrics(own)} for env, own in by_env.items()},
            "truncated": fmean(trace.truncated for trace in traces),
            "completion_tokens": sum(trace.output_tokens for trace in traces),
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
        self._explain_drops(traces)
        parts = [
            f"step {batch.step:>{len(str(self._steps))}}/{self._steps}",
            "" if reward is None else f"reward {reward:.2f}",
            f"loss {update.loss:+.4f}",
            f"teacher kl {fmean(gaps):.3f}" if gaps else "",
            f"flat groups {flat}/{len(batch.groups)}",
            f"dropped {dropped.total()}/{len(traces)} ({', '.join(dropped)})" if dropped else "",
            f"mismatch {update.mismatch_kl:.0e}",
            f"{seconds:.1f} s",
        ]
        say("  ".join(filter(None, parts)))
        self._seconds = dict.fromkeys(self._seconds, 0.0)

    def evaluations(self, evaluations: list[Evaluation]) -> None:
        for each in evaluations:
            row = {
                "step": each.step,
                "env": each.env,
                "reward": each.reward,
                "stderr": each.stderr,
                "n": len(each.episodes) - each.dropped,
                "baseline": each.baseline.reward if each.baseline else None,
                "dropped": each.dropped,
                "metrics": mean_metrics(each.traces),
            }
            self._folder.append("eval.jsonl", [row])
            self._folder.append("samples.jsonl", (_readable(each.step, "eval", trace) for trace in each.traces))
            self._explain_drops(each.traces)
            self._show(each)
        self.restart_clock()

    def comparisons(self, comparisons: list[Comparison]) -> None:
        for each in comparisons:
            self._folder.append("teachers.jsonl", [asdict(each)])
            if each.student is None or each.reference is None:
                say(f"{each.env} gave no rewards, so it is not known whether {each.reference_name} beats the student")
                continue
            scores = f"{each.reference:.2f} and the student {each.student:.2f} on {each.n} training tasks of {each.env}"
            if each.reference > each.student:
                say(f"{each.reference_name} scores {scores}")
            else:
                say(f"warning: {each.reference_name} is no better than the student. It scores {scores}")
        self.restart_clock()

    def _explain_drops(self, traces: Iterable[Trace]) -> None:
        """The first of each cause. The others are counted, and are in samples.jsonl."""
        for trace in traces:
            if trace.failure and (trace.env, trace.failure.cause) not in self._explained:
                self._explained.add((trace.env, trace.failure.cause))
                where = f" at {trace.task.origin}" if trace.task.origin else ""
                lines = [_printable(line) for line in trace.failure.detail.splitlines()]
                say(f"warning: {trace.env} dropped a rollout{where}: " + "\n  | ".join(lines))

    def _show(self, evaluation: Evaluation) -> None:
        reward, baseline = evaluation.reward, evaluation.baseline
        when = "after training" if evaluation.step else "before training"
        if reward is None:
            say(f"held-out {evaluation.env} {when}, with no reward:")
        else:
            before = self._first_score.setdefault(evaluation.env, reward)
            notes = [
                f"{len(evaluation.scores)} prompts",
                f"{evaluation.dropped} more were dropped" if evaluation.dropped else "",
                f"baseline {baseline.reward:.2f}, {baseline.name}" if baseline else "",
                ", ".join(f"{name} {value:.2f}" for name, value in mean_metrics(evaluation.traces).items()),
            ]
            score = f"{before:.2f} -> {reward:.2f}" if evaluation.step and before is not None else f"{reward:.2f}"
            say(
                f"held-out {evaluation.env} {when}: {score} +/- {evaluation.stderr:.2f} "
                f"({'; '.join(filter(None, notes))})"
            )
        for trace in _spread([trace for trace in evaluation.traces if trace.usable]):
            # As repr, so that a model's output cannot send control codes to the terminal.
            asked = [message.get("content") for message in trace.turns[-1].messages][-1]
            shown = "" if trace.reward is None else f"  reward {trace.reward:g}"
            say(f"  {asked!r:.60} -> {trace.reply!r:.60}{shown}")


def _spread(traces: Sequence[Trace]) -> Sequence[Trace]:
    return traces[:: max(1, len(traces) // _SAMPLES_SHOWN)][:_SAMPLES_SHOWN]


def _printable(line: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line[:500])


def _readable(step: int, split: str, trace: Trace) -> dict[str, Any]:
    """`prompt` is all that came before the last reply."""
    last = trace.turns[-1] if trace.turns else None
    row = {
        "step": step,
        "split": split,
        "env": trace.env,
        "reward": trace.reward,
        "prompt": last.messages if last else trace.messages or trace.task.prompt,
        "completion": last and last.completion.message.model_dump(mode="json", exclude_defaults=True),
        "answer": _plain(trace.task.answer),
        "finish_reason": last and last.completion.finish_reason,
        "episode": trace.episode,
        "agent": trace.agent,
    }
    extras = {
        "metrics": trace.metrics,
        "info": _plain(trace.info),
        "dropped": trace.failure and trace.failure._asdict(),
    }
    return row | {key: value for key, value in extras.items() if value}


def _plain(value: object) -> Any:
    try:
        return to_jsonable_python(value, inf_nan_mode="strings", fallback=repr)
    except ValueError:
        return repr(value)
