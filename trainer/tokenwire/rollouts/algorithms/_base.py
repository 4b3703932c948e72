"""What an algorithm is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenwire.rollouts._trace import Sample, Trace


class Algorithm(ABC):
    """Each environment has an instance of its own, which may keep state from group to group."""

    @abstractmethod
    def advantages(self, traces: Sequence[Trace]) -> list[float]:
        """One for each trace of a group. There is at least one trace, and all of them can be trained on."""

    def score_group(self, group: Sequence[Trace]) -> list[float | None]:
        """The advantage of each trace, or None for one that is left out."""
        usable = [trace.trainable and not trace.errored and bool(trace.completion.completion_ids) for trace in group]
        traces = [trace for trace, use in zip(group, usable, strict=True) if use]
        advantages = iter(self.advantages(traces) if traces else ())
        return [next(advantages) if use else None for use in usable]

    def sample(self, trace: Trace, advantage: float, temperature: float) -> Sample:
        """The sampled tokens feed `rl`, unless the advantage is 0: they would only swell the loss's denominator."""
        turn = trace.completion
        prompt, length = len(turn.prompt_ids), len(turn.completion_ids)

        def on_completion(value: float) -> list[float]:
            return [0.0] * prompt + [value] * length

        return Sample(
            token_ids=turn.prompt_ids + turn.completion_ids,
            temperature=temperature,
            sampled_mask=[False] * prompt + [True] * length,
            sampler_logprobs=[0.0] * prompt + turn.logprobs,
            reference_logprobs=on_completion(0.0),
            advantages=on_completion(advantage),
            rl_weights=on_completion(1.0 if advantage else 0.0),
            ce_weights=on_completion(0.0),
            ref_kl_weights=on_completion(0.0),
        )
