"""GRPO: a trace's advantage is its reward less the mean of its group."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import ClassVar, Literal

from tokenwire.core._validation import StrictModel
from tokenwire.rollouts._trace import Trace
from tokenwire.rollouts.algorithms._base import Algorithm


class GrpoConfig(StrictModel):
    least_group_size: ClassVar[int] = 2

    type: Literal["grpo"] = "grpo"
    divide_by_std: bool = False

    def build(self) -> Algorithm:
        return Grpo(self)


class Grpo(Algorithm):
    def __init__(self, config: GrpoConfig) -> None:
        self._config = config

    def advantages(self, traces: Sequence[Trace]) -> list[float]:
        rewards = [trace.reward for trace in traces]
        if len(set(rewards)) == 1:
            return [0.0] * len(rewards)  # exactly: a rounded mean would leave crumbs, and the group would be trained on
        mean = fmean(rewards)
        scale = stdev(rewards) + 1e-4 if self._config.divide_by_std else 1.0
        return [(reward - mean) / scale for reward in rewards]
