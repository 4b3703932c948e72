"""Runs a tree's new nodes on the keys and values of its old ones."""

from collections.abc import Sequence
from typing import Any

import torch

from tokenwire.core import PrefixTree
from tokenwire.models._causal import BRANCH, TRUNK, CausalModel
from tokenwire.services.embedded._attention import NAME, TreeAttention

_LEAST_NODES, _MOST_NODES = 2**13, 2**15  # the second bounds a pass's mask
_CACHE_BYTES = 2**28


class MaskedCache:
    """transformers' own cache and attention, which suit every model."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._cache: Any = None

    def room(self) -> int:
        """The nodes that it should hold at most. Here every node slows every other."""
        return _LEAST_NODES

    def extend(self, tree: PrefixTree, nodes: Sequence[int], start: int) -> torch.Tensor:
        """Run the nodes from `start` on. Gives a row of logits for each of `nodes`."""
        logits, self._cache = self._model.extend(tree, nodes, start, self._cache)
        return logits

    def keep(self, nodes: Sequence[int]) -> None:
        """Follow `PrefixTree.subtree`."""
        kept = torch.tensor(nodes, device=self._model.device)
        for layer in self._cache.layers:
            layer.keys, layer.values = layer.keys.index_select(-2, kept), layer.values.index_select(-2, kept)


class GatheredCache:
    """The same through `TreeAttention`."""

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._attention = TreeAttention()

    @torch.inference_mode()
    def room(self) -> int:
        """More for a model whose keys and values are small."""
        trial, tree = GatheredCache(self._model), PrefixTree()
        trial.extend(tree, tree.add([0]), 0)
        node_bytes = sum(store[:, 0].nbytes for store in trial._attention.stores)
        return min(max(_CACHE_BYTES // node_bytes, _LEAST_NODES), _MOST_NODES)

    def extend(self, tree: PrefixTree, nodes: Sequence[int], start: int) -> torch.Tensor:
        module, config = self._model.module, self._model.config
        self._attention.plan(tree, start, module.dtype)
        # For this pass only, so that the module still takes ordinary calls.
        usual, config._attn_implementation = config._attn_implementation, NAME
        try:
            logits: torch.Tensor = module(
                input_ids=torch.tensor([tree.tokens[start:]]),
                position_ids=torch.tensor([tree.depths[start:]]),
                logits_to_keep=torch.tensor(nodes, dtype=torch.long) - start,
                use_cache=False,
                tree_attention=self._attention,
            ).logits[0]
        finally:
            config._attn_implementation = usual
        return logits

    def keep(self, nodes: Sequence[int]) -> None:
        self._attention.keep(nodes)


@torch.inference_mode()
def can_gather(model: CausalModel) -> bool:
    # Gathering takes a few kernels for each block of rows, and a GPU would wait on their launches.
    if model.no_tree_reason or model.device.type != "cpu" or model.config._attn_implementation != "sdpa":
        return False
    tree, cache, plain = PrefixTree(), GatheredCache(model), model.plain_logits(BRANCH)[2:]
    try:
        start = len(tree.add(TRUNK))
        cache.extend(tree, [], 0)
        error = (cache.extend(tree, tree.add(BRANCH)[2:], start) - plain).abs().max()
    except Exception:  # a model's own code can fail in any way under an attention that it does not know
        return False
    return bool(error <= max(1e-4, 8 * torch.finfo(model.module.dtype).eps) * plain.abs().max())
