"""Attention over a prefix tree, without a mask the size of the tree squared.

Number the nodes in depth-first order. A node's descendants then have the numbers from its own up to its `end`, so
two comparisons tell whether a query sees a key. FlexAttention makes a block mask of that. Elsewhere each block of
queries attends to just the keys that one of them sees. A long first sequence gets plain causal attention.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tokenwire.core import PrefixTree

NAME = "tokenwire_tree"
_BLOCK = 256
_MOST_KEYS_KEPT = 2**14  # over all blocks. Past this, their keys and masks are made again for the backward pass


class TreeLayout:
    def __init__(self, tree: PrefixTree, device: torch.device, *, flex: bool = False) -> None:
        sizes = [1] * len(tree)
        for node in reversed(range(len(tree))):
            if tree.parents[node] >= 0:
                sizes[tree.parents[node]] += sizes[node]
        starts, free = [], dict[int, int]()
        for node, parent in enumerate(tree.parents):
            starts.append(free.get(max(parent, -1), 0))
            free[max(parent, -1)], free[node] = starts[node] + sizes[node], starts[node] + 1
        self._start = torch.tensor(starts, device=device)
        self._end = self._start + torch.tensor(sizes, device=device)
        chain = next((node for node in range(1, len(tree)) if tree.parents[node] != node - 1), len(tree))
        self._chain = chain if chain >= min(_BLOCK, len(tree)) else 0
        self._flex = flex

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (self._start[keys] <= self._start[queries]) & (self._start[queries] < self._end[keys])

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self._chain == len(self._start):
            return sdpa_attention_forward(module, query, key, value, None, **options)[0]
        if self._flex:
            return flex_attention_forward(module, query, key, value, self._block_mask, **options)[0]

        def block(queries: Tensor, keys: Tensor, own: Tensor) -> Tensor:
            mask = self.sees(queries[:, None], keys)[None, None]
            seen = key.index_select(2, keys), value.index_select(2, keys)
            return sdpa_attention_forward(module, own, *seen, mask, **options)[0]

        run: Callable[..., Tensor] = block
        if sum(len(keys) for _, keys in self._blocks) > _MOST_KEYS_KEPT:
            run = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
        first, *others = query.split([self._chain, *(len(queries) for queries, _ in self._blocks)], 2)
        parts = [run(*pair, own) for pair, own in zip(self._blocks, others, strict=True)]
        if self._chain:
            seen = key[:, :, : self._chain], value[:, :, : self._chain]
            parts.insert(0, sdpa_attention_forward(module, first, *seen, None, **options)[0])
        return torch.cat(parts, 1)

    @cached_property
    def _blocks(self) -> list[tuple[Tensor, Tensor]]:
        nodes, start = torch.arange(len(self._start), device=self._start.device), self._start
        return [
            (queries, nodes[(start <= start[queries].max()) & (self._end > start[queries].min())])
            for queries in nodes[self._chain :].split(_BLOCK)
        ]

    @cached_property
    def _block_mask(self) -> BlockMask:
        size = len(self._start)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self.sees(query.clamp(max=size - 1), key.clamp(max=size - 1))  # the last block reaches past the end

        build = _compiled_builder() if self._start.is_cuda else create_block_mask
        mask: BlockMask = build(sees, None, None, size, size, device=self._start.device)
        return mask


def flex_problem(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why FlexAttention cannot be used here, if it cannot: it needs a compiler, and kernels that fit the GPU."""
    tree, generator = PrefixTree(), torch.Generator(device).manual_seed(0)
    for branch in range(3):
        tree.add([*range(150), *[branch] * 70])
    inputs = torch.randn(4, 1, 2, len(tree), head_size, generator=generator, device=device, dtype=dtype)
    results = []
    try:
        for flex in (False, True):
            qkv = inputs[:3].clone().requires_grad_()
            output = TreeLayout(tree, device, flex=flex).attend(torch.nn.Module(), *qkv)
            (gradient,) = torch.autograd.grad(output, qkv, inputs[3].transpose(1, 2))
            results.append(torch.cat([output.flatten(), gradient.flatten()]).float())
    except Exception as error:  # the compiler has many
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return (
        None
        if torch.allclose(results[0], results[1], atol=0.05, rtol=0.05)
        else "its results differ from plain attention's"
    )


@cache
def _compiled_builder() -> Callable[..., Any]:
    """Uncompiled, it makes the whole dense mask first."""
    return torch.compile(create_block_mask, dynamic=True)


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    tree_layout: TreeLayout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_layout is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return tree_layout.attend(module, query, key, value, **options), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, sdpa_mask)
