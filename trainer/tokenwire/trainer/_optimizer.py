"""AdamW over float32 master weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tokenwire.core import TrainingError
from tokenwire.recipe._training import OptimConfig
from tokenwire.trainer._shard import gathered, local


class Optimizer:
    """With `rounded`, the model holds the weights in that precision, as they are served, and the masters are copies.

    Small steps add up in the masters long before rounding lets them through, so the masters are another policy than
    the one that samples: at a rate of 1e-6 they were 4e-2 from it in mismatch_kl after 7 steps.
    """

    def __init__(self, parameters: Mapping[str, Tensor], config: OptimConfig, rounded: torch.dtype | None) -> None:
        self.updates = 0
        self._parameters, self._config, self._rounded = parameters, config, rounded
        self._masters = {name: each.detach().clone() for name, each in parameters.items()} if rounded else parameters
        self._adam = torch.optim.AdamW(
            self._masters.values(), betas=(config.beta1, config.beta2), weight_decay=config.weight_decay, fused=True
        )
        # Made now, so that a run without the memory for them fails at once, and a checkpoint always has them.
        for master in self._masters.values():
            self._adam.state[master] = {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}
        # Kept from step to step: made anew among the activations, they would leave the heap full of holes. It also
        # gives an unused expert a gradient of 0 in any layout.
        for each in parameters.values():
            each.grad = torch.zeros_like(each)
        self.restored(0)

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds. After loading into them, call `restored`."""
        found = {f"weights/{name}": master.detach() for name, master in self._masters.items()}
        for moment in ("exp_avg", "exp_avg_sq"):
            found |= {f"{moment}/{name}": self._adam.state[master][moment] for name, master in self._masters.items()}
        return found

    def restored(self, updates: int) -> None:
        self.updates = updates
        for master in self._masters.values():
            self._adam.state[master]["step"] = torch.tensor(float(updates), device=master.device)
        self._round()

    def zero_grad(self) -> None:
        for each in self._parameters.values():
            assert each.grad is not None
            each.grad.zero_()

    def descend(self, step: int, lr: float) -> float:
        """Returns the gradient's norm before clipping."""
        for name, parameter in self._parameters.items():
            self._masters[name].grad = parameter.grad
        norm = gathered(torch.nn.utils.clip_grad_norm_(self._masters.values(), self._config.max_grad_norm)).item()
        if not math.isfinite(norm):
            raise TrainingError(f"Step {step}: the gradient is not finite, and was not applied. Lower optim.lr.")
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self.updates += 1
        self._round()
        return norm

    def _round(self) -> None:
        if self._rounded:
            for name, parameter in self._parameters.items():
                local(parameter).copy_(local(self._masters[name]).to(self._rounded))
