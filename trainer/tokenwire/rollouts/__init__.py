"""Environments, algorithms, and the collection of batches. No torch, and no tokenizer."""

from tokenwire.rollouts._episode import Agent, Episode
from tokenwire.rollouts._frozen import FrozenModelConfig
from tokenwire.rollouts._models import Models
from tokenwire.rollouts._sample import Branch, Sample
from tokenwire.rollouts._trace import DroppedError, Task, Trace, Turn
from tokenwire.rollouts.algorithms._base import Algorithm, AlgorithmConfig, Reference
from tokenwire.rollouts.environments._base import Attempts, Baseline, Environment, EnvironmentConfig

__all__ = [
    "Agent",
    "Algorithm",
    "AlgorithmConfig",
    "Attempts",
    "Baseline",
    "Branch",
    "DroppedError",
    "Environment",
    "EnvironmentConfig",
    "Episode",
    "FrozenModelConfig",
    "Models",
    "Reference",
    "Sample",
    "Task",
    "Trace",
    "Turn",
]
