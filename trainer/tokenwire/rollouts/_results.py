"""Groups, batches and evaluations, as the trainer gets them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from tokenwire.rollouts._sample import Sample
from tokenwire.rollouts._trace import Trace
from tokenwire.rollouts.environments._base import Baseline


@dataclass(frozen=True)
class Group:
    """`advantages` has one for each trace, and `origins` has the trace of each sample."""

    env: str
    traces: list[Trace]
    advantages: list[float | None]
    samples: list[Sample]
    origins: list[Trace]
    solved: bool

    @property
    def failed(self) -> bool:
        return not any(trace.usable for trace in self.traces)

    @property
    def trained(self) -> bool:
        return any(sample.trained_mask.any() for sample in self.samples)

    @property
    def flat(self) -> bool:
        return not (self.failed or self.trained)


@dataclass(frozen=True)
class Batch:
    """`policy_version` is the oldest that the server stamped on any of its tokens.

    Unless the newest weights have sampled its groups, `probes` has a short sample of theirs, which is compared and not
    trained. `state` is what the collector needs to go on after it.
    """

    step: int
    policy_version: int
    groups: list[Group]
    probes: list[Sample]
    state: dict[str, Any]

    @property
    def traces(self) -> list[Trace]:
        return [trace for group in self.groups for trace in group.traces]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples] + self.probes


@dataclass(frozen=True)
class Evaluation:
    """One episode for each task. Its score is the mean reward of its trainable agents."""

    step: int
    env: str
    episodes: list[list[Trace]]
    baseline: Baseline | None

    @property
    def traces(self) -> list[Trace]:
        return [trace for episode in self.episodes for trace in episode]

    @property
    def scores(self) -> list[float]:
        return [score for episode in self.episodes if (score := mean_reward(episode)) is not None]

    @property
    def dropped(self) -> int:
        return sum(not any(trace.usable for trace in episode) for episode in self.episodes)

    @property
    def reward(self) -> float | None:
        return fmean(scores) if (scores := self.scores) else None

    @property
    def stderr(self) -> float | None:
        scores = self.scores
        return stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else 0.0 if scores else None


@dataclass(frozen=True)
class Comparison:
    """Mean rewards of the student, and of what it is to learn from, over the same `n` training tasks."""

    env: str
    reference_name: str
    student: float | None
    reference: float | None
    n: int


def mean_reward(traces: Iterable[Trace]) -> float | None:
    rewards = [trace.reward for trace in traces if trace.usable and trace.reward is not None]
    return fmean(rewards) if rewards else None


def mean_metrics(traces: Iterable[Trace]) -> dict[str, float]:
    """Each over the traces that have it. Agents of several names also get a reward each."""
    values, usable = defaultdict(list), [trace for trace in traces if trace.usable]
    several = len({trace.agent for trace in usable}) > 1
    for trace in usable:
        for name, value in trace.metrics.items():
            values[name].append(value)
        if several and trace.reward is not None:
            values[f"reward/{trace.agent}"].append(trace.reward)
    return {name: fmean(each) for name, each in values.items()}
