"""The user's own rows, judged by reward functions."""

from collections import Counter
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tokenwire.core import InputError
from tokenwire.core._validation import refuse
from tokenwire.rollouts._episode import Episode
from tokenwire.rollouts._trace import Failure, Task, Trace
from tokenwire.rollouts._user_code import load_object
from tokenwire.rollouts.environments._base import Attempts, Baseline, Environment, EnvironmentConfig
from tokenwire.rollouts.environments._rows import RowsConfig, RowTask, read_tasks
from tokenwire.rollouts.rewards import RewardCall, RewardConfig, RewardPart, Rewards
from tokenwire.rollouts.rewards._matching import acceptable

_EXACT = [RewardPart(function="exact")]


class DatasetConfig(RowsConfig, EnvironmentConfig):
    """Left out, `reward` is exact match if the rows have answers. Distillation needs none."""

    type: Literal["dataset"] = "dataset"
    reward: RewardConfig | None = None
    reward_timeout: float = Field(default=60.0, gt=0)
    tools: list[str] = Field(default_factory=list)
    max_turns: int | None = Field(default=None, ge=2)

    @model_validator(mode="after")
    def _turns_need_tools(self) -> Self:
        if self.max_turns and not self.tools:
            raise refuse({"max_turns": "bounds the rounds of tool calls, but there are no tools."})
        return self

    def build(self) -> Environment:
        return Dataset(self)


class Dataset(Environment):
    times_its_scoring = True

    def __init__(self, config: DatasetConfig) -> None:
        rows = read_tasks(config)
        self.train_tasks, self.eval_tasks = rows.train, rows.held_out
        self.tools = [load_object(reference) for reference in config.tools]
        self._columns, self._max_turns = rows.columns, config.max_turns or 8
        parts = config.reward or _EXACT
        rewards = Rewards(parts, timeout=config.reward_timeout)
        self._rewards = None if rewards.needs_answer and rows.no_answers else rewards
        if self._rewards is None:
            self.no_reward_reason = f"{rows.no_answers} Set answer_column, or set reward to a function of your own."
            if config.reward:
                raise InputError(f"A built-in reward needs answers, but {self.no_reward_reason}", param="answer_column")
        elif rewards.best is not None:  # all parts are built in
            self.best_reward = rewards.best
            for task in (*rows.train, *rows.held_out):
                _check_answer(task)
            if parts == _EXACT and rows.held_out:
                ((commonest, _),) = Counter(acceptable(task.answer)[0] for task in rows.train).most_common(1)
                share = fmean(commonest in acceptable(task.answer) for task in rows.held_out)
                self.baseline = Baseline("the commonest answer", share)

    async def start(self) -> None:
        if self._rewards:
            await self._rewards.start(self._columns)

    async def close(self) -> None:
        if self._rewards:
            await self._rewards.aclose()

    async def play(self, task: Task, episode: Episode) -> None:
        await episode.agent(tools=self.tools).act(task.prompt, max_turns=self._max_turns)

    async def score(self, attempts: Attempts) -> None:
        task, traces = attempts.task, attempts.traces
        if not self._rewards:
            return
        assert isinstance(task, RowTask)
        call = RewardCall(
            prompts=[task.text or task.prompt] * len(traces),
            completions=[_completion(task, trace) for trace in traces],
            completion_ids=[
                [id_ for turn in trace.turns for id_ in turn.completion.completion_ids] for trace in traces
            ],
            replies=[trace.reply for trace in traces],
            answers=[task.answer] * len(traces),
            columns={name: [task.info.get(name)] * len(traces) for name in self._columns},
            step=attempts.step,
            steps=attempts.steps,
        )
        for trace, score in zip(traces, await self._rewards.score(call), strict=True):
            trace.reward, trace.failure = score.reward, Failure("reward", score.error) if score.error else None
            trace.metrics |= score.metrics
            trace.info |= score.extra


def _check_answer(task: Task) -> None:
    try:
        if not acceptable(task.answer):
            raise ValueError("the answer is empty. Fill it in, or delete the row")
    except ValueError as error:
        raise InputError(f"{task.origin}: {error}.") from None


def _completion(task: RowTask, trace: Trace) -> Any:
    """In the shape that TRL gives: text for a text prompt, and otherwise messages."""
    if trace.tools:
        return trace.messages[len(task.prompt) :]
    text = trace.turns[-1].text
    return text if task.text else [{"role": "assistant", "content": text}]
