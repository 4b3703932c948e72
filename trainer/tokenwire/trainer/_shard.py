"""Divides a model among the ranks with FSDP2. Only rank 0 ever holds all of it, in host memory."""

from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from tokenwire.core import LoraConfig
from tokenwire.models._causal import CausalModel
from tokenwire.trainer._ranks import Ranks
from tokenwire.trainer._scorer import Scorer


def empty_model(config: Any, lora: LoraConfig | None) -> CausalModel:
    with torch.device("meta"):
        model = CausalModel(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
        if lora:
            model.add_lora(lora)
    return model


@torch.no_grad()
def shard(scorer: Scorer, whole: CausalModel | None, ranks: Ranks, dtype: torch.dtype) -> None:
    """Shards an empty model, and fills it from rank 0's `whole`, tensor by tensor. It computes in `dtype`."""
    ranks.ensure_group()
    mesh = init_device_mesh(ranks.device.type, (ranks.size,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in scorer.layers():
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    fully_shard(scorer, mesh=mesh, mp_policy=precision, reshard_after_forward=False)  # its head is needed at once
    scorer.to_empty(device=ranks.device)
    for name, parameter in scorer.module.named_parameters():
        source = (
            whole.module.get_parameter(name).detach() if whole else torch.empty(parameter.shape, device=ranks.device)
        )
        local(parameter).copy_(local(distribute_tensor(source, mesh, parameter.placements)))
    for name, buffer in scorer.module.named_buffers():
        if whole:
            buffer.copy_(whole.module.get_buffer(name))
        dist.broadcast(buffer, 0)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, to read or change in place."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
