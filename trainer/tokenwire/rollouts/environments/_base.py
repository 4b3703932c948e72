"""What an environment is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from tokenwire.core import ParsedMessage
from tokenwire.core._validation import StrictModel
from tokenwire.rollouts._trace import Task
from tokenwire.rollouts.algorithms import AlgorithmConfig


@dataclass(frozen=True)
class Baseline:
    """The held-out score of a trivial strategy, which a trained model has to beat to mean anything."""

    name: str
    reward: float


class Environment(ABC):
    """`best_reward`, where it is known, tells a solved task from one that gives no signal."""

    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    best_reward: float | None = None
    baseline: Baseline | None = None

    @abstractmethod
    async def rewards(self, task: Task, replies: Sequence[ParsedMessage]) -> list[float]:
        """One for each reply of a group."""


class BaseEnvironmentConfig(StrictModel):
    type: str
    name: str | None = Field(default=None, min_length=1)
    algo: AlgorithmConfig | None = None

    @property
    def label(self) -> str:
        return self.name or self.type
