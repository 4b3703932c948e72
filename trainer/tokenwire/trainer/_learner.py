"""One optimizer step on one batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tokenwire.core import MismatchError, TrainingError
from tokenwire.models._causal import TORCH_DTYPES, CausalModel
from tokenwire.recipe import Recipe
from tokenwire.rollouts._sample import Sample
from tokenwire.trainer._layout import Pick, micro_batches
from tokenwire.trainer._loss import Tokens, loss, mismatch_kl

# By served dtype. Equal weights give about 1e-11 in float32, and rounding alone about 1e-3 in bfloat16.
_MISMATCH_LIMITS = {"F32": 1e-5, "F16": 5e-3, "BF16": 5e-2}
_CHECKED_WHEN_FLAT = 8


@dataclass(frozen=True)
class Update:
    loss: float
    mismatch_kl: float
    grad_norm: float
    lr: float
    loss_tokens: int
    tree_tokens: int


class Learner:
    """For a policy in 16 bits, the model holds the rounded weights that are served, and the optimizer float32 masters.

    Small steps add up in the masters long before rounding lets them through, so the masters are another policy than
    the one that samples: at a rate of 1e-6 they were 4e-2 from it in mismatch_kl after 7 steps.
    """

    def __init__(self, model: CausalModel, recipe: Recipe, served_dtype: str = "F32") -> None:
        self._limit = recipe.policy.max_mismatch or _MISMATCH_LIMITS[served_dtype]
        self._model = model
        self._recipe = recipe
        self._parameters = list(model.module.parameters())
        self._served = TORCH_DTYPES[served_dtype]
        rounds = self._served != torch.float32
        self._masters = [each.detach().clone() for each in self._parameters] if rounds else self._parameters
        self._round()
        optim = recipe.optim
        self._optimizer = torch.optim.AdamW(
            self._masters, betas=(optim.beta1, optim.beta2), weight_decay=optim.weight_decay, fused=True
        )

    def step(self, step: int, samples: Sequence[Sample]) -> Update:
        """The weights change only if the batch has something to learn from, and passes the checks."""
        picks: list[Pick] = [(sample, positions) for sample in samples if (positions := sample.trained_positions())]
        lr = self._recipe.optim.lr_at(step, self._recipe.steps)
        self._model.module.zero_grad()
        total, mismatch, tree_tokens = self.accumulate(picks) if picks else (0.0, 0.0, 0)
        if not any(sample.sampled_mask[t] for sample, positions in picks for t in positions):
            # Nothing that the policy sampled is trained, but some of it is compared, so that no step goes unchecked.
            own = [(sample, positions) for sample in samples if (positions := sample.sampled_positions())]
            with torch.no_grad():
                _, mismatch, checked = self.accumulate(own[:: math.ceil(len(own) / _CHECKED_WHEN_FLAT)])
            tree_tokens += checked
        if not mismatch < self._limit:
            raise MismatchError(
                f"Step {step}: the policy server's logprobs are not the trainer's (mismatch_kl {mismatch:.1e}, limit "
                f"{self._limit:.0e})."
            )
        grad_norm = self._descend(step, lr) if picks else 0.0
        return Update(total, mismatch, grad_norm, lr, sum(len(positions) for _, positions in picks), tree_tokens)

    def accumulate(self, picks: Sequence[Pick]) -> tuple[float, float, int]:
        """Add the loss's gradient, where gradients are on. Returns the loss, the mismatch and the tokens run."""
        counts = Tokens.of(picks).counts()
        total, tree_tokens, mismatches = 0.0, 0, []
        for micro in micro_batches(picks, self._model, self._recipe.batch.micro_batch_tokens):
            tokens, logprobs = Tokens.of(micro.picks, self._model.device), micro.logprobs(self._model)
            share = loss(logprobs, tokens, counts, self._recipe.loss)
            if share.requires_grad:
                share.backward()
            total += share.item()
            tree_tokens += len(micro.tree)
            mismatches.append(mismatch_kl(logprobs, tokens.sampler_logprobs)[tokens.sampled_mask])
        mismatch = torch.cat(mismatches)
        return total, mismatch.sum().item() / max(len(mismatch), 1), tree_tokens

    def _descend(self, step: int, lr: float) -> float:
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._recipe.optim.max_grad_norm).item()
        if not math.isfinite(grad_norm):
            raise TrainingError(f"Step {step}: the gradient is not finite, and was not applied. Lower optim.lr.")
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        for master, parameter in zip(self._masters, self._parameters, strict=True):
            master.grad = parameter.grad
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._round()
        return grad_norm

    @torch.no_grad()
    def _round(self) -> None:
        if self._masters is not self._parameters:
            for master, parameter in zip(self._masters, self._parameters, strict=True):
                parameter.copy_(master.to(self._served))
