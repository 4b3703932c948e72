"""MaxRL: GRPO's advantage over the group's mean reward, so that a rare success counts for more."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar, Literal

from tokenwire.rollouts._trace import Trace
from tokenwire.rollouts.algorithms._base import Algorithm, AlgorithmConfig, centred, rewards_of

log = logging.getLogger(__name__)


class MaxRlConfig(AlgorithmConfig):
    least_group_size: ClassVar[int] = 2

    type: Literal["max_rl"] = "max_rl"

    def build(self) -> Algorithm:
        return MaxRl()


class MaxRl(Algorithm):
    _warned = False

    def advantages(self, traces: Sequence[Trace]) -> list[float]:
        rewards = rewards_of(traces)
        if min(rewards) < 0 and not self._warned:
            self._warned = True
            log.warning(
                "warning: %s has a negative reward. max_rl learns nothing from a group whose mean is not above 0.",
                traces[0].env,
            )
        mean = fmean(rewards)
        return [advantage / mean if mean > 0 else 0.0 for advantage in centred(rewards)]
