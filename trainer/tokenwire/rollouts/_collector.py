"""Pulls groups of rollouts through the InferenceClient, for training and for evaluation."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from tokenwire.core import InputError, MismatchError
from tokenwire.core._tasks import gather
from tokenwire.rollouts._models import Models
from tokenwire.rollouts._play import play
from tokenwire.rollouts._results import Batch, Comparison, Evaluation, Group, mean_reward
from tokenwire.rollouts._sample import Sample, branches
from tokenwire.rollouts._sampler import Voice
from tokenwire.rollouts._schedule import derive_seed, task_index
from tokenwire.rollouts._signal import FailureWatch, SignalWatch, all_failed
from tokenwire.rollouts._source import Source
from tokenwire.rollouts._trace import DroppedError, Task, Trace, Turn
from tokenwire.rollouts._versions import Versions
from tokenwire.rollouts.algorithms._base import Reference

_EVALUATED_AT_ONCE = 512
_TASKS_COMPARED = 32
_PROBE_PROMPT = [{"role": "user", "content": "Hi"}]
_PROBE_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Collector:
    """Strictly on-policy: step n takes only tokens that the server stamped with version n - 1 of this run."""

    models: Models
    versions: Versions
    sources: Sequence[Source]
    prompts: int
    steps: int
    seed: int

    async def batches(self) -> AsyncIterator[Batch]:
        """A batch is sampled when it is asked for, so push the weights before asking."""
        signal, failures = SignalWatch(self.steps), FailureWatch(self.steps)
        for step in range(1, self.steps + 1):
            batch = await self._batch(step)
            failures.observe(batch)
            yield batch
            signal.observe(batch)

    async def evaluate(self, step: int) -> list[Evaluation]:
        """A greedy episode of every held-out task, from the weights that `step` published."""
        evaluations, slots = [], asyncio.Semaphore(_EVALUATED_AT_ONCE)

        async def attempt(source: Source, task: Task, voice: Voice, index: int) -> list[Trace]:
            async with slots:
                return await self._once(source, task, voice, index, step, evaluating=True)

        for source in self.sources:
            if tasks := source.environment.eval_tasks:
                voice = await source.voice(self._models(step), "policy", greedy=True)
                episodes = await gather(attempt(source, task, voice, index) for index, task in enumerate(tasks))
                evaluation = Evaluation(step, source.name, episodes, source.environment.baseline)
                if evaluation.dropped == len(tasks):
                    raise all_failed("the held-out tasks", evaluation.traces)
                self._check_version(evaluation.traces, step)
                evaluations.append(evaluation)
        return evaluations

    async def compare(self) -> list[Comparison]:
        """For each environment that distils, whether there is anything to learn."""
        return [
            await self._compare(each, each.algorithm.reference) for each in self.sources if each.algorithm.reference
        ]

    async def _batch(self, step: int) -> Batch:
        models, slots = self._models(step - 1), range((step - 1) * self.prompts, step * self.prompts)
        played = await gather(self._play(slot, step, models) for slot in slots)
        # In the order of the slots, whichever ended first, because an algorithm may keep state.
        advantages = [source.algorithm.score_group(traces) for source, traces in played]
        groups = await gather(_group(*pair, each, models) for pair, each in zip(played, advantages, strict=True))
        compared = any(sample.sampled_positions() for group in groups for sample in group.samples)
        probes = [] if compared else [await self._probe(step, models)]
        self._check_version([*(trace for group in groups for trace in group.traces), *probes], step - 1)
        return Batch(step, step - 1, groups, [branch.sample() for probe in probes for branch in branches(probe)])

    async def _play(self, slot: int, step: int, models: Models) -> tuple[Source, list[Trace]]:
        """`slot` counts prompts over the whole run. The environments take turns."""
        position, turn = divmod(slot, len(self.sources))
        source = self.sources[turn]
        tasks = source.environment.train_tasks
        task = tasks[task_index(self.seed, source.name, len(tasks), position)]
        voice, seed = await source.voice(models, source.algo.rollout_model), derive_seed(self.seed, slot)
        size = source.group_size
        return source, await play(
            source, task, voice, episodes=size, seed=seed, step=step, steps=self.steps, evaluating=False
        )

    async def _probe(self, step: int, models: Models) -> Trace:
        """So that a step which the policy has no part in still checks the weights that it serves."""
        source = next((each for each in self.sources if each.replays), self.sources[0])
        cuts = {} if source.replays else {"top_p": 1.0, "top_k": 0}
        params = source.params.model_copy(update={"max_tokens": _PROBE_TOKENS, "seed": step, **cuts})
        (completion,) = await models.policy.generate(_PROBE_PROMPT, params, cache_salt=models.version)
        turn = Turn(messages=_PROBE_PROMPT, completion=completion)
        return Trace(env=source.name, task=Task(prompt=_PROBE_PROMPT), temperature=params.temperature, turns=[turn])

    async def _compare(self, source: Source, reference: Reference) -> Comparison:
        models, tasks = self._models(0), source.environment.train_tasks
        student, teacher = [await source.voice(models, each, greedy=True) for each in ("policy", reference.model)]
        unhinted = []

        async def both(position: int) -> tuple[float, float] | None:
            task = tasks[task_index(self.seed, source.name, len(tasks), position)]
            own, voice = await self._once(source, task, student, position, 0, evaluating=False), teacher
            if reference.hint and (first := next((trace for trace in own if trace.usable), None)):
                voice = replace(teacher, hint=partial(reference.hint, first))
                try:
                    reference.hint(first, first.messages)
                except DroppedError as error:
                    unhinted.append(error)
            if (ours := mean_reward(own)) is None:
                return None
            theirs = mean_reward(await self._once(source, task, voice, position, 0, evaluating=False))
            return None if theirs is None else (ours, theirs)

        count = min(len(tasks), _TASKS_COMPARED)
        pairs = [pair for pair in await gather(map(both, range(count))) if pair]
        if len(unhinted) == count:
            raise InputError(f"{source.name}: {unhinted[0]}")
        ours, theirs = map(fmean, zip(*pairs, strict=True)) if pairs else (None, None)
        return Comparison(source.name, reference.name, ours, theirs, len(pairs))

    async def _once(
        self, source: Source, task: Task, voice: Voice, index: int, step: int, *, evaluating: bool
    ) -> list[Trace]:
        seed = derive_seed(source.name, index)  # not the run's, so that all runs are judged on the same episodes
        return await play(
            source, task, voice, episodes=1, seed=seed, step=step, steps=self.steps, evaluating=evaluating
        )

    def _models(self, version: int) -> Models:
        return replace(self.models, version=self.versions.name(version))

    def _check_version(self, traces: Sequence[Trace], expected: int) -> None:
        turns = [turn for trace in traces if trace.by_policy for turn in trace.turns]
        stamps = {span.version for turn in turns for span in turn.completion.weight_versions}
        if wrong := stamps - {self.versions.name(expected)}:
            raise MismatchError(
                f"The policy server sampled from weights {', '.join(sorted(wrong))}, but this run last pushed "
                f"{self.versions.name(expected)}. The server restarted, or another trainer is pushing to it."
            )


async def _group(source: Source, traces: list[Trace], advantages: list[float | None], models: Models) -> Group:
    async def samples_of(trace: Trace, advantage: float | None) -> list[Sample]:
        if advantage is None:
            return []
        try:
            return await gather(source.algorithm.sample(branch, advantage, models) for branch in branches(trace))
        except DroppedError as error:
            trace.failure = error.failure
            return []

    samples = [each for some in await gather(map(samples_of, traces, advantages)) for each in some]
    best = source.environment.best_reward
    solved = best is not None and all(trace.reward == best for trace in traces if trace.usable)
    return Group(source.name, traces, advantages, samples, solved)
