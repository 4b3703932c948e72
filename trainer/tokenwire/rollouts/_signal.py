"""Stops a run that has nothing to learn from."""

from collections import Counter
from collections.abc import Sequence

from tokenwire.core import NoSignalError, TrainingError
from tokenwire.rollouts._results import Batch, Group
from tokenwire.rollouts._trace import Trace

_FLAT_STEPS = 10
_FAILED_GROUPS_AT_FIRST = 8
_FAILED_GROUPS_LATER = 64


class SignalWatch:
    """Flat batches are normal once a run has learned, and on a task that is solved. From the start, they are not."""

    def __init__(self, steps: int, seen: bool = False) -> None:
        self._last_chance = min(steps, _FLAT_STEPS)
        self.seen = seen

    def observe(self, groups: Sequence[Group]) -> None:
        if scored := [group for group in groups if not group.failed]:
            self.seen = self.seen or any(group.trained for group in scored) or all(group.solved for group in scored)

    def check(self, batch: Batch) -> None:
        traces = [trace for trace in batch.traces if trace.usable]
        if self.seen or batch.step < self._last_chance or not traces:
            return
        cut = sum(trace.truncated for trace in traces) / len(traces)
        raise NoSignalError(
            f"No learning signal in {batch.step} steps: in every group, every rollout's advantage was 0, as when all "
            f"get the same reward. In the last step one said {traces[0].reply!r:.200} and got {traces[0].reward}, "
            f"and {cut:.0%} were cut off at sampling.max_tokens. "
            "Raise batch.group_size, sampling.temperature or sampling.max_tokens, or start from a stronger model."
        )


class FailureWatch:
    """Bounds the drops: an environment may not lose one whole group after another."""

    def __init__(self, steps: int, worked: Sequence[str] = ()) -> None:
        self._steps = steps
        self.worked = set(worked)
        self._lost: dict[str, list[list[Trace]]] = {}

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        for group in groups:
            if group.failed:
                self._lost.setdefault(group.env, []).append(group.traces)
            else:
                self.worked.add(group.env)
                self._lost.pop(group.env, None)
        for env, lost in self._lost.items():
            at_first = 1 if step == self._steps else _FAILED_GROUPS_AT_FIRST
            if len(lost) >= (_FAILED_GROUPS_LATER if env in self.worked else at_first):
                raise all_failed(f"the last {len(lost)} groups", [trace for traces in lost for trace in traces])


def all_failed(what: str, traces: Sequence[Trace]) -> TrainingError:
    failures = [(trace, trace.failure) for trace in traces if trace.failure]
    causes = Counter(failure.cause for _, failure in failures)
    trace, failure = next(pair for pair in reversed(failures) if pair[1].cause == causes.most_common(1)[0][0])
    counts = ", ".join(f"{cause} {count}" for cause, count in causes.most_common())
    where = f", at {trace.task.origin}" if trace.task.origin else ""
    return TrainingError(
        f"{trace.env}: every rollout of {what} has failed ({counts}). The last{where}:\n{failure.detail}"
    )
