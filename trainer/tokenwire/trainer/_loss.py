"""The three-part loss over flat lists of tokens. It knows no algorithm and no layout.

With p the trainer's logprob, q the sampler's, f the reference's, x = p - q, and k = 1 inside the trust region:

    rl      -k * adv_tau * advantage * exp(x) + kl_tau * x^2
    ce      -p
    ref_kl  -k * stopgrad(f - p) * exp(x) + 0.001 * x^2

Each part is weighted per token, summed, and divided by its number of tokens in the whole step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
from torch import Tensor

from tokenwire.recipe._training import DppoLoss, IcepopLoss, IpoLoss, LossConfig
from tokenwire.rollouts._sample import Sample

_REF_MASK_LOW = 0.2
_REF_KL_TAU = 0.001


class Counts(NamedTuple):
    rl: int
    ce: int
    ref_kl: int


@dataclass(frozen=True)
class Tokens:
    """`Sample`'s lists at chosen positions, end to end."""

    sampled_mask: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor
    advantages: Tensor
    rl_weights: Tensor
    ce_weights: Tensor
    ref_kl_weights: Tensor

    @classmethod
    def of(cls, picks: Sequence[tuple[Sample, Sequence[int]]], device: torch.device | None = None) -> "Tokens":
        def column(name: str) -> Tensor:
            values = [getattr(sample, name)[t] for sample, positions in picks for t in positions]
            return torch.tensor(values, dtype=torch.bool if name == "sampled_mask" else torch.float64, device=device)

        return cls(*(column(field.name) for field in fields(cls)))

    def members(self) -> tuple[Tensor, Tensor, Tensor]:
        return (self.rl_weights != 0) & self.sampled_mask, self.ce_weights != 0, self.ref_kl_weights != 0

    def counts(self) -> Counts:
        return Counts(*(int(member.sum()) for member in self.members()))


def loss(logprobs: Tensor, tokens: Tokens, counts: Counts, config: LossConfig) -> Tensor:
    """These tokens' share of the step's loss. `counts` are the whole step's, so shares and gradients add up."""
    rl, ce, ref = tokens.members()
    p, q = logprobs.double(), tokens.sampler_logprobs
    rl_loss = _rl(p[rl], q[rl], tokens.advantages[rl], config)
    ref_loss = _ref_kl(p[ref], q[ref], tokens.reference_logprobs[ref])
    return (
        (tokens.rl_weights[rl] * rl_loss).sum() / max(counts.rl, 1)
        + (tokens.ce_weights[ce] * -p[ce]).sum() / max(counts.ce, 1)
        + (tokens.ref_kl_weights[ref] * ref_loss).sum() / max(counts.ref_kl, 1)
    )


def mismatch_kl(logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Per token, an estimate of KL(sampler, trainer) that is never negative: exp(x) - x - 1."""
    x = logprobs.detach().double() - sampler_logprobs
    return x.expm1() - x


def _rl(p: Tensor, q: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    x, moved = p - q, p.detach().exp() - q.exp()
    match config:
        case IpoLoss():
            trusted, kl_tau = moved.abs() <= config.eps, config.kl_tau
        case DppoLoss():
            trusted = torch.where(advantages > 0, moved <= config.mask_high, moved >= -config.mask_low)
            kl_tau = config.kl_tau
        case IcepopLoss():
            trusted, kl_tau = (x >= math.log(config.ratio_low)) & (x <= math.log(config.ratio_high)), 0.0
    return -config.adv_tau * advantages * _trusted_ratio(x, trusted) + kl_tau * x.square()


def _ref_kl(p: Tensor, q: Tensor, f: Tensor) -> Tensor:
    x, trusted = p - q, p.detach().exp() - q.exp() >= -_REF_MASK_LOW
    return -(f - p.detach()) * _trusted_ratio(x, trusted) + _REF_KL_TAU * x.square()


def _trusted_ratio(x: Tensor, trusted: Tensor) -> Tensor:
    # Selected before exp: outside the region exp(x) can overflow, and 0 * inf is NaN.
    return x.masked_fill(~trusted, -torch.inf).exp()
