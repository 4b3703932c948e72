"""Stops a run that has nothing to learn from."""

from collections.abc import Sequence

from tokenwire.core import NoSignalError
from tokenwire.rollouts._trace import Trace

_PATIENCE = 10


class SignalWatch:
    """Flat batches are normal once a run has learned, and on a task that is solved. From the start, they are not."""

    def __init__(self, steps: int) -> None:
        self._last_chance = min(steps, _PATIENCE)
        self._seen = False

    def observe(self, step: int, traces: Sequence[Trace], *, signal: bool, solved: bool) -> None:
        self._seen = self._seen or signal or solved
        if self._seen or step < self._last_chance:
            return
        cut = sum(trace.completion.finish_reason == "length" for trace in traces) / len(traces)
        raise NoSignalError(
            f"No learning signal in {step} steps: within every group, all rollouts got the same reward. "
            f"In the last step one said {traces[0].completion.message.content!r:.200} and got {traces[0].reward:g}, "
            f"and {cut:.0%} were cut off at sampling.max_tokens. "
            "Raise batch.group_size, sampling.temperature or sampling.max_tokens, or start from a stronger model."
        )
