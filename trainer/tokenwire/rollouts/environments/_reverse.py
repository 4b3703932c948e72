"""Reverse a list of three names: a task that a 135M model half knows, and learns on a CPU in minutes."""

import random
from collections.abc import Iterable, Sequence
from itertools import combinations, permutations
from typing import Literal

from tokenwire.core import ParsedMessage
from tokenwire.rollouts._trace import Task
from tokenwire.rollouts.environments._base import BaseEnvironmentConfig, Baseline, Environment

_NAMES = (
    *("Alice", "Anna", "Ben", "Carl", "David", "Emma", "Frank", "Grace", "Henry", "Jack"),
    *("Kate", "Leo", "Lucy", "Mary", "Nick", "Oliver", "Paul", "Rose", "Sam", "Tom"),
)
_LESSON = (
    {"role": "system", "content": "Reverse the list."},
    {"role": "user", "content": "Zoe, Adam, Max"},
    {"role": "assistant", "content": "Max, Adam, Zoe"},
)
_HELD_OUT_SETS = 16


class ReverseConfig(BaseEnvironmentConfig):
    type: Literal["reverse"] = "reverse"

    def build(self) -> Environment:
        return Reverse()


class Reverse(Environment):
    best_reward = 1.0
    baseline = Baseline("the names in a random order", 1 / 6)

    def __init__(self) -> None:
        # Whole sets are held out, so training sees no order of them. The split is the same whatever the run's seed.
        rng = random.Random(0)
        sets = sorted(combinations(_NAMES, 3), key=lambda _: rng.random())
        self.eval_tasks = _tasks(sets[:_HELD_OUT_SETS])
        self.train_tasks = _tasks(sets[_HELD_OUT_SETS:])

    async def rewards(self, task: Task, replies: Sequence[ParsedMessage]) -> list[float]:
        return [float(reply.content.strip() == task.answer) for reply in replies]


def _tasks(sets: Iterable[Sequence[str]]) -> list[Task]:
    return [
        Task(prompt=[*_LESSON, {"role": "user", "content": ", ".join(order)}], answer=", ".join(reversed(order)))
        for names in sets
        for order in permutations(names)
    ]
