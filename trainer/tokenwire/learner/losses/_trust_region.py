"""The three-part loss, under each of three trust regions.

With p the trainer's logprob, q the sampler's, f the reference's, x = p - q, and k = 1 inside the trust region:

    rl      -k * adv_tau * advantage * exp(x) + kl_tau * x^2
    ce      -p
    ref_kl  -k * stopgrad(f - p) * exp(x) + 0.001 * x^2

Each part is weighted per token, summed, and divided by its number of tokens in the whole step. The metric `masked` is
the share of the `rl` tokens that lie outside the trust region.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire.learner.losses._seam import Counts, LossShare, Tokens

_REF_MASK_LOW = 0.2
_REF_KL_TAU = 0.001


@dataclass(frozen=True, kw_only=True)
class _ThreePartLoss(ABC):
    adv_tau: float
    kl_tau: float = 0.0

    @abstractmethod
    def trusts(self, log_ratio: Tensor, moved: Tensor, advantages: Tensor) -> Tensor:
        """Which tokens are inside the trust region. `moved` is the trainer's probability less the sampler's."""

    def __call__(self, logprobs: Tensor, tokens: Tokens, counts: Counts) -> LossShare:
        logprobs = logprobs.double()
        log_ratio = logprobs - tokens.sampler_logprobs
        moved = logprobs.detach().exp() - tokens.sampler_logprobs.exp()

        rl_weights = tokens.rl_weights * tokens.sampled_mask
        in_rl = rl_weights != 0
        trusted = self.trusts(log_ratio.detach(), moved, tokens.advantages)
        gain = self.adv_tau * tokens.advantages * _ratio_where(in_rl & trusted, log_ratio)
        loss = _mean(self.kl_tau * log_ratio.square() - gain, rl_weights, counts.rl)
        if counts.ce:
            loss = loss + _mean(-logprobs, tokens.ce_weights, counts.ce)
        if counts.ref_kl:
            ratio = _ratio_where((tokens.ref_kl_weights != 0) & (moved >= -_REF_MASK_LOW), log_ratio)
            gain = (tokens.reference_logprobs - logprobs.detach()) * ratio
            loss = loss + _mean(_REF_KL_TAU * log_ratio.square() - gain, tokens.ref_kl_weights, counts.ref_kl)
        return LossShare(loss, {"masked": (in_rl & ~trusted).sum().double() / max(counts.rl, 1)})


@dataclass(frozen=True, kw_only=True)
class Ipo(_ThreePartLoss):
    """Trusts a token while its probability is within `eps` of the sampler's."""

    eps: float

    def trusts(self, log_ratio: Tensor, moved: Tensor, advantages: Tensor) -> Tensor:
        return moved.abs() <= self.eps


@dataclass(frozen=True, kw_only=True)
class Dppo(_ThreePartLoss):
    """Trusts a token until its probability has moved too far in the direction of its advantage."""

    mask_low: float
    mask_high: float

    def trusts(self, log_ratio: Tensor, moved: Tensor, advantages: Tensor) -> Tensor:
        return torch.where(advantages > 0, moved <= self.mask_high, moved >= -self.mask_low)


@dataclass(frozen=True, kw_only=True)
class Icepop(_ThreePartLoss):
    """Trusts a token while the ratio of its probability to the sampler's is in a range."""

    ratio_low: float
    ratio_high: float

    def trusts(self, log_ratio: Tensor, moved: Tensor, advantages: Tensor) -> Tensor:
        return (log_ratio >= math.log(self.ratio_low)) & (log_ratio <= math.log(self.ratio_high))


def _ratio_where(chosen: Tensor, log_ratio: Tensor) -> Tensor:
    # Selected before exp: elsewhere the ratio can overflow, and 0 * inf is NaN.
    return log_ratio.masked_fill(~chosen, -torch.inf).exp()


def _mean(terms: Tensor, weights: Tensor, count: int) -> Tensor:
    return torch.where(weights != 0, weights * terms, 0).sum() / max(count, 1)
