"""Linear layers for the few rows of a decoding pass on a CPU."""

from functools import partial

import torch
from torch import Tensor

# For these, MKL takes about half the time when the weights are the left factor. It is no faster for more or fewer.
_ROWS = range(4, 65)


def favor_few_rows(module: torch.nn.Module) -> None:
    if not torch.backends.mkl.is_available():
        return
    for layer in module.modules():
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in _ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    columns = inputs.reshape(-1, layer.in_features).T.contiguous()
    outputs = torch.mm(layer.weight, columns).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs.add_(layer.bias)
