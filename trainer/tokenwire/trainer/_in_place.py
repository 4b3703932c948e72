"""Operations that write into memory which is already there. On a CPU, new memory costs as much as the sums."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def accumulate_in_place(module: torch.nn.Module) -> None:
    """For a model that is not sharded, and whose trained parameters always have a `grad`."""
    # The few rows in use are added to the gradient, in place of a second table that is mostly zeros.
    module.get_input_embeddings().sparse = True  # type: ignore[operator]
    for layer in module.modules():
        if type(layer) is torch.nn.Linear and layer.weight.requires_grad:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    outputs: Tensor = _Product.apply(inputs, layer.weight)  # type: ignore[no-untyped-call]
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    """The matmul itself adds to the weight's gradient. Autograd would make a matrix of that size, and then add it."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        context.weight = weight  # the parameter itself: a saved tensor may come back as a copy without `grad`
        return torch.nn.functional.linear(inputs, weight)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        (inputs,), weight = context.saved_tensors, context.weight
        weight.grad.addmm_(gradient.reshape(-1, len(weight)).T, inputs.reshape(-1, weight.shape[1]))
        return gradient @ weight if context.needs_input_grad[0] else None, None


def logprobs_at(logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """`logits.log_softmax(-1)[rows, ids]`, for a column of rows. It overwrites `logits`."""
    logprobs: Tensor = _LogprobsAt.apply(logits, rows, ids)  # type: ignore[no-untyped-call]
    return logprobs


class _LogprobsAt(torch.autograd.Function):
    """The logits become their own gradient. Autograd would make three more tensors of their size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        shifted = logits.detach().sub_(logits.amax(-1, keepdim=True))
        picked, weights = shifted[rows, ids], shifted.exp_()
        sums = weights.sum(-1)
        context.save_for_backward(weights, sums, rows, ids)
        return picked - sums.log()[rows]

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, sums, rows, ids = context.saved_tensors
        totals = torch.zeros_like(sums).index_put_((rows[:, 0],), gradient.sum(1), accumulate=True)
        return weights.mul_((-totals / sums)[:, None]).index_put_((rows, ids), gradient, accumulate=True), None, None
