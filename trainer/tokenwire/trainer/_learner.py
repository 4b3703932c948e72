"""The model and its optimizer on every rank, and one step on one batch."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from tokenwire.core import MismatchError, Weights
from tokenwire.models._causal import TORCH_DTYPES, CausalModel, as_weights
from tokenwire.recipe import Recipe
from tokenwire.rollouts._sample import Sample
from tokenwire.trainer import _tensors
from tokenwire.trainer._attention import flex_problem
from tokenwire.trainer._disturbance import Disturbance
from tokenwire.trainer._in_place import accumulate_in_place
from tokenwire.trainer._layout import MicroBatch, Pick, deal
from tokenwire.trainer._loss import Tokens, loss, mismatch_kl
from tokenwire.trainer._optimizer import Optimizer
from tokenwire.trainer._ranks import Ranks, collective
from tokenwire.trainer._scorer import Scorer, Traits
from tokenwire.trainer._shard import empty_model, gathered, local, shard

# By the coarser of the served and the computed dtype. Equal weights give about 1e-11 in float32, and rounding alone
# about 1e-3 in bfloat16.
_MISMATCH_LIMITS = {"F32": 1e-5, "F16": 5e-3, "BF16": 5e-2}
_CHECKED_WHEN_FLAT = 8
_IDLE = Sample.plain([0, 0])


@dataclass(frozen=True)
class Update:
    loss: float
    mismatch_kl: float
    off_policy_kl: float | None
    grad_norm: float
    lr: float
    loss_tokens: int
    tree_tokens: int


@dataclass(frozen=True)
class Measures:
    """Over all ranks. The two KLs are of the tokens that these weights sampled, and of those that older ones did."""

    loss: float = 0.0
    mismatch_kl: float | None = None
    off_policy_kl: float | None = None
    tree_tokens: int = 0


class Learner:
    """Make it with `start`. `notes` say how it runs, where that is not the fastest way."""

    @classmethod
    def start(cls, model: CausalModel, recipe: Recipe, served: str = "F32", ranks: Ranks | None = None) -> "Learner":
        """`model` is in host memory, and is given up. `served` is the policy's dtype."""
        ranks = ranks or Ranks()
        if recipe.lora:
            model.add_lora(recipe.lora, recipe.seed)
        # Without what may be a user's classes, which the other ranks have not loaded.
        plain = recipe.model_copy(update={"env": [], "algo": None, "renderer": None})
        arguments = (plain, served, model.module.config, Traits.of(model))
        with ranks.calling(cls, *arguments):
            return cls(ranks, *arguments, model)

    def __init__(
        self, ranks: Ranks, recipe: Recipe, served: str, config: Any, traits: Traits, whole: CausalModel | None = None
    ) -> None:
        self.ranks, self._recipe, self._served = ranks, recipe, served
        self.dtype = _computed_dtype(recipe, served, ranks.device)
        self.precision = "BF16" if self.dtype == "BF16" else served
        self.notes = (
            [f"it runs one sequence at a time, because {traits.no_tree_reason}"] if traits.no_tree_reason else []
        )
        # FSDP also is what casts for bfloat16, and keeps gradients in float32.
        sharded = ranks.size > 1 or self.dtype != "F32"
        model = whole if whole and not sharded else empty_model(config, recipe.lora)
        self.config, self.unsharded = model.config, None if sharded else model
        budget = recipe.batch.micro_batch_tokens
        above = {"auto": budget, True: 0, False: None}[recipe.trainer.activation_checkpointing]
        self._scorer = Scorer(model.module, traits, recompute_above=above, flex=traits.blocks and self._takes_flex())
        if sharded:
            shard(self._scorer, whole, ranks, TORCH_DTYPES[self.dtype])
        else:
            self._scorer.to(ranks.device)
            if ranks.device.type == "cpu":
                accumulate_in_place(model.module)
        self._trained = model.trained()
        rounded = None if served in ("F32", self.dtype) else TORCH_DTYPES[served]
        for frozen in (local(each) for each in model.module.parameters() if rounded and not each.requires_grad):
            frozen.copy_(frozen.to(rounded))
        self._optimizer = Optimizer(self._trained, recipe.optim, rounded)
        self._disturbance = Disturbance(model, recipe.lora)

    def weights(self, dtype: str | None = None) -> Weights:
        """A live view of what is trained, as it is served. Each tensor is gathered when it is read."""
        # A step changes nearly every float32 value, so a copy to take deltas from would be wasted.
        lent = self._served == "F32" and self.unsharded is not None and self.ranks.device.type == "cpu"
        return as_weights(self._trained, dtype or self._served, self._gather, lent)

    @collective
    def step(self, step: int, samples: Sequence[Sample]) -> Update:
        """The weights change only if the batch has something to learn from, and passes the checks."""
        picks: list[Pick] = [(sample, positions) for sample in samples if (positions := sample.trained_positions())]
        trained = checked = Measures()
        if picks:
            self._optimizer.zero_grad()
            trained = self.accumulate(picks)
        if trained.mismatch_kl is None:
            # Nothing that these weights sampled is trained, but some of it is compared, so no step goes unchecked.
            own = [(each, positions) for each in samples if not each.stale and (positions := each.sampled_positions())]
            with torch.no_grad():
                checked = self.accumulate(own[:: math.ceil(len(own) / _CHECKED_WHEN_FLAT) or 1])
        mismatch = trained.mismatch_kl or checked.mismatch_kl or 0.0
        limit = self._recipe.policy.max_mismatch or _MISMATCH_LIMITS[self.precision]
        if not mismatch < limit:
            raise MismatchError(
                f"Step {step}: the policy server's logprobs are not the trainer's (mismatch_kl {mismatch:.1e}, limit "
                f"{limit:.0e})."
            )
        lr = self._recipe.optim.lr_at(step, self._recipe.steps)
        return Update(
            loss=trained.loss,
            mismatch_kl=mismatch,
            off_policy_kl=trained.off_policy_kl,
            grad_norm=self._optimizer.descend(step, lr) if picks else 0.0,
            lr=lr,
            loss_tokens=sum(len(positions) for _, positions in picks),
            tree_tokens=trained.tree_tokens + checked.tree_tokens,
        )

    def accumulate(self, picks: Sequence[Pick]) -> Measures:
        """Adds the loss's gradient, where gradients are on. Every rank has all picks, and runs its share."""
        ranks, counts = self.ranks, Tokens.of(picks).counts()
        sums = torch.zeros(6, dtype=torch.float64, device=ranks.device)
        budget, trees = self._recipe.batch.micro_batch_tokens, not self._scorer.traits.no_tree_reason
        for shares in deal(picks, budget, ranks.size, trees=trees):
            # A rank with no share runs a token that has no loss, or the others would wait for it.
            micro = MicroBatch(shares[ranks.rank] or [(_IDLE, [1])])
            tokens, logprobs = Tokens.of(micro.picks, ranks.device), self._forward(micro)
            share = loss(logprobs, tokens, counts, self._recipe.loss)
            if share.requires_grad:
                (share * ranks.size).backward()  # FSDP averages over the ranks
            stale = torch.tensor([sample.stale for sample, positions in micro.picks for _ in positions]).to(
                ranks.device
            )
            gaps = mismatch_kl(logprobs, tokens.sampler_logprobs)
            fresh, old = gaps[tokens.sampled_mask & ~stale], gaps[tokens.sampled_mask & stale]
            sums[:3] += torch.stack([share.detach(), fresh.sum(), old.sum()])
            sums[3:] += sums.new_tensor([len(fresh), len(old), len(micro.tree) if shares[ranks.rank] else 0])
        total, fresh_sum, old_sum, fresh_count, old_count, tree_tokens = ranks.sum(sums).tolist()
        means = (part / count if count else None for part, count in ((fresh_sum, fresh_count), (old_sum, old_count)))
        return Measures(total, next(means), next(means), int(tree_tokens))

    @collective
    def logprobs(self, picks: Sequence[Pick], other_head: bool = False) -> list[float]:
        """Of one tree. With `other_head`, the head is that of the weights before the last `disturb`."""
        with torch.no_grad(), self._disturbance.of_the_head() if other_head else nullcontext():
            return self._forward(MicroBatch(picks)).tolist()

    @collective
    def disturb(self) -> None:
        """Changes the weights enough to show. A second call undoes it exactly."""
        self._disturbance.toggle()

    @collective
    def save(self, folder: Path) -> int:
        """Returns the number of updates so far, which `load` needs."""
        _tensors.save(self._optimizer.tensors(), folder, self.ranks)
        return self._optimizer.updates

    @collective
    def load(self, folder: Path, updates: int) -> None:
        _tensors.load(self._optimizer.tensors(), folder, self.ranks)
        self._optimizer.restored(updates)

    @collective
    def _gather(self, name: str) -> Tensor:
        return gathered(self._trained[name].detach().to(TORCH_DTYPES[self._served]))

    def _forward(self, micro: MicroBatch) -> Tensor:
        logprobs: Tensor = self._scorer(micro)
        if isinstance(self._scorer, FSDPModule) and not torch.is_grad_enabled():
            self._scorer.reshard()  # which the backward pass does otherwise
        return logprobs

    def _takes_flex(self) -> bool:
        if self.ranks.device.type != "cuda":
            return False
        size = getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads
        if problem := flex_problem(self.ranks.device, TORCH_DTYPES[self.dtype], size):
            self.notes.append(f"it runs without FlexAttention ({problem})")
        return problem is None


def _computed_dtype(recipe: Recipe, served: str, device: torch.device) -> str:
    """On a CPU without special units, bfloat16 is many times slower than float32."""
    if recipe.trainer.dtype != "auto":
        return {"float32": "F32", "bfloat16": "BF16"}[recipe.trainer.dtype]
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "BF16" if native and served == "BF16" else "F32"
