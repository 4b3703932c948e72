"""From a trace's tree of turns to the per-token lists that the trainer gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenwire.core import PrefixTree
from tokenwire.rollouts._trace import Trace, Turn


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Index t of each list describes token t, given the tokens before it. Index 0 is never trained.

    A token belongs to each part of the loss in which its weight is not 0. Unused values are 0. `sampled_mask` marks
    what the policy sampled. Where top-p or top-k cut its distribution, `kept` has the ids that were left. A
    `stale` one was sampled, at least in part, by older weights than it is trained on.
    """

    token_ids: list[int]
    temperature: float
    sampled_mask: list[bool]
    sampler_logprobs: list[float]
    reference_logprobs: list[float]
    advantages: list[float]
    rl_weights: list[float]
    ce_weights: list[float]
    ref_kl_weights: list[float]
    kept: Mapping[int, Sequence[int]] = field(default_factory=dict)
    stale: bool = False

    @classmethod
    def plain(cls, token_ids: list[int]) -> "Sample":
        """One that feeds no part of the loss."""
        columns = ("sampler_logprobs", "reference_logprobs", "advantages", "rl_weights", "ce_weights", "ref_kl_weights")
        zeros: dict[str, Any] = {name: [0.0] * len(token_ids) for name in columns}
        return cls(token_ids=token_ids, temperature=1.0, sampled_mask=[False] * len(token_ids), **zeros)

    def trained_positions(self) -> list[int]:
        return [
            t
            for t in range(1, len(self.token_ids))
            if (self.rl_weights[t] and self.sampled_mask[t]) or self.ce_weights[t] or self.ref_kl_weights[t]
        ]

    def sampled_positions(self) -> list[int]:
        return [t for t in range(1, len(self.token_ids)) if self.sampled_mask[t]]


@dataclass(frozen=True)
class Branch:
    """A path from `root` to a leaf. `turns` and `observed` (position to role) leave out what an earlier path has."""

    trace: Trace
    root: Turn
    turns: list[Turn]
    observed: dict[int, str]

    @property
    def token_ids(self) -> list[int]:
        return self.turns[-1].token_ids

    @property
    def sampled(self) -> list[int]:
        return [t for turn in self.turns for t in range(len(turn.completion.prompt_ids), len(turn.token_ids))]

    def sample(
        self, *, advantage: float = 0.0, ce: Mapping[int, float] | None = None, reference: Sequence[float] | None = None
    ) -> Sample:
        """The sampled tokens feed `rl` with `advantage`, and `ref_kl` with `reference`, a logprob for every token.

        `ce` has weights by position. An advantage of 0 feeds nothing: it would only swell the loss's denominator.
        """
        token_ids, by_policy = self.token_ids, self.trace.by_policy
        if reference is not None and len(reference) != len(token_ids):
            raise ValueError(f"reference has {len(reference)} logprobs for {len(token_ids)} tokens.")
        if not by_policy and (advantage or reference is not None):
            raise ValueError("Only ce can train on what a teacher has sampled.")
        sampled = self.sampled if by_policy else []
        completions = [turn.completion for turn in self.turns] if by_policy else []
        logprobs = dict(zip(sampled, (each for done in completions for each in done.logprobs), strict=True))
        kept = [ids for done in completions for ids in done.sampling_mask or ()]

        def column(values: Mapping[int, float]) -> list[float]:
            return [values.get(t, 0.0) for t in range(len(token_ids))]

        return Sample(
            token_ids=token_ids,
            temperature=self.trace.temperature,
            sampled_mask=[t in logprobs for t in range(len(token_ids))],
            sampler_logprobs=column(logprobs),
            reference_logprobs=column({} if reference is None else {t: reference[t] for t in sampled}),
            advantages=column(dict.fromkeys(sampled, advantage)),
            rl_weights=column(dict.fromkeys(sampled, float(advantage != 0))),
            ce_weights=column(ce or {}),
            ref_kl_weights=column(dict.fromkeys(sampled, float(reference is not None))),
            kept=dict(zip(sampled, kept, strict=True)) if kept else {},
        )


def branches(trace: Trace) -> list[Branch]:
    """Every sampled token is in exactly one, in the context that it was sampled in."""
    parents, found = trace.parents(), []
    taken: set[int] = set()
    tree, seen = PrefixTree(), set[int]()
    for leaf in sorted(set(range(len(parents))).difference(parents)):
        path = [leaf]
        while (parent := parents[path[-1]]) is not None:
            path.append(parent)
        own = [index for index in reversed(path) if index not in taken]
        taken.update(own)
        observed = {
            t: role
            for index in own
            if (parent := parents[index]) is not None
            for role, positions in trace.turns[index].observations
            for start in [len(trace.turns[parent].token_ids)]
            for t in positions
            if t >= start
        }
        if observed:
            nodes = tree.add(trace.turns[leaf].token_ids)
            observed = {t: role for t, role in observed.items() if nodes[t] not in seen}
            seen.update(nodes[t] for t in observed)
        found.append(Branch(trace, trace.turns[path[-1]], [trace.turns[index] for index in own], observed))
    return found
