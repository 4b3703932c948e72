"""What a rollout leaves behind, and the per-token lists that the trainer gets."""

from dataclasses import dataclass

from tokenwire.clients import Completion
from tokenwire.core import Message


@dataclass(frozen=True, kw_only=True)
class Task:
    prompt: list[Message]
    answer: str


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One agent's attempt at a task. One that `errored` or is not `trainable` gets no advantage and is in no mean."""

    env: str
    task: Task
    completion: Completion
    reward: float
    errored: bool = False
    trainable: bool = True


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Index t of each list describes token t, given the tokens before it. Index 0 is never trained.

    A token belongs to each part of the loss in which its weight is not 0. Unused values are 0.
    """

    token_ids: list[int]
    temperature: float
    sampled_mask: list[bool]
    sampler_logprobs: list[float]
    reference_logprobs: list[float]
    advantages: list[float]
    rl_weights: list[float]
    ce_weights: list[float]
    ref_kl_weights: list[float]

    def trained_positions(self) -> list[int]:
        return [
            t
            for t in range(1, len(self.token_ids))
            if (self.rl_weights[t] and self.sampled_mask[t]) or self.ce_weights[t] or self.ref_kl_weights[t]
        ]

    def sampled_positions(self) -> list[int]:
        return [t for t in range(1, len(self.token_ids)) if self.sampled_mask[t]]
