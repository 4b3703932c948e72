"""The lines of a run's logs. A field that an earlier version did not write, or a later one adds, does no harm."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel

Number = Annotated[float | None, AfterValidator(lambda value: value if math.isfinite(value or 0) else None)]
"""None stands for NaN and infinity too."""


class Row(BaseModel):
    log: ClassVar[str]


class EnvMeans(BaseModel):
    reward: Number = None
    metrics: dict[str, Number] = {}


class Step(Row):
    log = "metrics.jsonl"

    step: int
    reward: Number = None
    envs: dict[str, EnvMeans] = {}
    loss: Number = None
    teacher_kl: Number = None
    grad_norm: Number = None
    mismatch_kl: Number = None
    off_policy_kl: Number = None
    staleness: Number = None
    groups: int = 0
    flat_groups: int = 0
    dropped: dict[str, int] = {}
    truncated: Number = None
    completion_tokens: int = 0
    seconds: float = 0.0
    rollout_seconds: float = 0.0
    train_seconds: float = 0.0
    push_seconds: float = 0.0


class Score(Row):
    log = "eval.jsonl"

    step: int
    env: str
    reward: Number = None
    stderr: Number = None
    n: int = 0
    baseline: Number = None
    dropped: int = 0
    dropped_reward: Number = None
    tasks: str | None = None

    @property
    def leaves_tasks_out(self) -> bool:
        """Whether it is the score of only those tasks that were not dropped."""
        return bool(self.dropped) and self.dropped_reward is None

    def has_tasks_of(self, other: "Score") -> bool:
        """Where either lacks their fingerprint, their number has to do."""
        return self.tasks == other.tasks if self.tasks and other.tasks else self.n == other.n


class Teacher(Row):
    log = "teachers.jsonl"

    env: str
    reference_name: str
    student: Number = None
    reference: Number = None
    n: int = 0


class Alert(Row):
    log = "warnings.jsonl"

    step: int | None = None
    kind: str = ""
    message: str


class Rollout(Row):
    log = "samples.jsonl"

    step: int
    split: str
    env: str
    agent: str = "agent"
    prompt: list[dict[str, Any]] = []
    completion: dict[str, Any] | None = None
    finish_reason: str | None = None
    answer: Any = None
    reward: Number = None
    advantage: Number = None
    group: int | None = None
    tools: list[str] = []
    metrics: dict[str, Number] = {}
    dropped: dict[str, Any] | None = None


class Token(BaseModel):
    position: int
    id: int
    text: str
    trained: bool = False
    logprob: Number = None
    advantage: Number = None
    teacher_logprob: Number = None
    ce_weight: Number = None


class Part(BaseModel):
    role: str
    tokens: list[Token]


class TokenView(Row):
    log = "tokens.jsonl"

    step: int
    env: str
    agent: str = "agent"
    reward: Number = None
    length: int
    loss_tokens: int
    parts: list[Part]


_Row = TypeVar("_Row", bound=Row)


def read_rows(folder: Path, kind: type[_Row], unread: Counter[str]) -> Iterator[_Row]:
    """One at a time. A line that is torn or damaged is left out, and counted in `unread` under its log's name."""
    if (folder / kind.log).exists():
        with (folder / kind.log).open("rb") as lines:
            for line in lines:
                try:
                    yield _parse(kind, line)
                except (ValueError, RecursionError):
                    unread[kind.log] += 1


def _parse(kind: type[_Row], line: bytes) -> _Row:
    try:
        return kind.model_validate_json(line)
    except ValueError:  # that parser is the faster, but refuses a lone surrogate
        return kind.model_validate(json.loads(line))
