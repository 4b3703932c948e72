"""Pulls groups of rollouts through the InferenceClient, for training and for evaluation."""

import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from tokenwire.clients import InferenceClient
from tokenwire.core import MismatchError, SamplingParams
from tokenwire.core._tasks import gather
from tokenwire.rollouts._config import BatchConfig, SamplingConfig
from tokenwire.rollouts._schedule import derive_seed, task_index
from tokenwire.rollouts._signal import SignalWatch
from tokenwire.rollouts._trace import Sample, Task, Trace
from tokenwire.rollouts._versions import Versions
from tokenwire.rollouts.algorithms._base import Algorithm
from tokenwire.rollouts.environments._base import Baseline, Environment


@dataclass(frozen=True)
class Source:
    """An environment, and the algorithm that learns from it."""

    name: str
    environment: Environment
    algorithm: Algorithm


@dataclass(frozen=True)
class Group:
    traces: list[Trace]
    advantages: list[float | None]
    samples: list[Sample]
    solved: bool

    @property
    def flat(self) -> bool:
        return not any(sample.trained_positions() for sample in self.samples)


@dataclass(frozen=True)
class Batch:
    """`policy_version` is the oldest that the server stamped on any of its tokens."""

    step: int
    policy_version: int
    groups: list[Group]

    @property
    def traces(self) -> list[Trace]:
        return [trace for group in self.groups for trace in group.traces]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples]


@dataclass(frozen=True)
class Evaluation:
    step: int
    env: str
    traces: list[Trace]
    baseline: Baseline | None

    @property
    def reward(self) -> float:
        return fmean(trace.reward for trace in self.traces)

    @property
    def stderr(self) -> float:
        rewards = [trace.reward for trace in self.traces]
        return stdev(rewards) / math.sqrt(len(rewards)) if len(rewards) > 1 else 0.0


@dataclass(frozen=True, kw_only=True)
class Collector:
    """Strictly on-policy: step n takes only tokens that the server stamped with version n - 1 of this run."""

    client: InferenceClient
    versions: Versions
    sources: Sequence[Source]
    batch: BatchConfig
    sampling: SamplingConfig
    seed: int

    async def batches(self, steps: int) -> AsyncIterator[Batch]:
        """A batch is sampled when it is asked for, so push the weights before asking."""
        watch, size = SignalWatch(steps), self.batch.prompts
        for step in range(1, steps + 1):
            groups = await gather(self._group(slot, step - 1) for slot in range((step - 1) * size, step * size))
            traces = [trace for group in groups for trace in group.traces]
            yield Batch(step, self._sampled_by(traces, expected=step - 1), groups)
            signal, solved = not all(group.flat for group in groups), all(group.solved for group in groups)
            watch.observe(step, traces, signal=signal, solved=solved)

    async def evaluate(self, step: int) -> list[Evaluation]:
        """Greedy replies to every held-out task, from the weights that `step` published."""
        greedy = SamplingParams(temperature=0, max_tokens=self.sampling.max_tokens)
        evaluations = []
        for source in self.sources:
            attempts = await gather(self._attempt(source, task, greedy, step) for task in source.environment.eval_tasks)
            traces = [trace for (trace,) in attempts]
            self._sampled_by(traces, expected=step)
            evaluations.append(Evaluation(step, source.name, traces, source.environment.baseline))
        return evaluations

    async def _group(self, slot: int, version: int) -> Group:
        """`slot` counts prompts over the whole run. The environments take turns."""
        position, turn = divmod(slot, len(self.sources))
        source = self.sources[turn]
        tasks = source.environment.train_tasks
        task = tasks[task_index(self.seed, source.name, len(tasks), position)]
        params = SamplingParams(
            n=self.batch.group_size, seed=derive_seed(self.seed, slot), **self.sampling.model_dump()
        )
        traces = await self._attempt(source, task, params, version)
        advantages = source.algorithm.score_group(traces)
        samples = [
            source.algorithm.sample(trace, advantage, params.temperature)
            for trace, advantage in zip(traces, advantages, strict=True)
            if advantage is not None
        ]
        solved = all(trace.reward == source.environment.best_reward for trace in traces)
        return Group(traces, advantages, samples, solved)

    async def _attempt(self, source: Source, task: Task, params: SamplingParams, version: int) -> list[Trace]:
        completions = await self.client.generate(task.prompt, params, cache_salt=self.versions.name(version))
        rewards = await source.environment.rewards(task, [completion.message for completion in completions])
        return [
            Trace(env=source.name, task=task, completion=completion, reward=reward)
            for completion, reward in zip(completions, rewards, strict=True)
        ]

    def _sampled_by(self, traces: Sequence[Trace], *, expected: int) -> int:
        stamps = {span.version for trace in traces for span in trace.completion.weight_versions}
        if wrong := stamps - {self.versions.name(expected)}:
            raise MismatchError(
                f"The policy server sampled from weights {', '.join(sorted(wrong))}, but this run last pushed "
                f"{self.versions.name(expected)}. The server restarted, or another trainer is pushing to it."
            )
        return min(map(self.versions.number, stamps))
