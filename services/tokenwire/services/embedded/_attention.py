"""Attention for a CPU, in which a node pays for its ancestors and not for the whole tree."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tokenwire.core import PrefixTree

NAME = "tokenwire_engine"

# Costs, in units of one row attending to one key.
_BLOCK_COST = 1500
_GATHER_COST = 6


class TreeAttention:
    """Keeps each layer's keys and values, a row for each node, in tensors that have room to grow."""

    def __init__(self) -> None:
        self.stores: list[torch.Tensor] = []
        self._blocks: list[tuple[slice, torch.Tensor, torch.Tensor]] = []
        self._start = self._turn = 0

    def plan(self, tree: PrefixTree, start: int, dtype: torch.dtype) -> None:
        """Prepare for a pass over the nodes from `start` on."""
        self._start, self._turn, self._blocks = start, 0, []
        visible = tree.mask(start)
        for rows in _cut(visible):
            nodes = np.flatnonzero(visible[rows].any(0))
            mask = torch.where(torch.from_numpy(visible[rows].take(nodes, 1)), 0.0, -torch.inf).to(dtype)
            self._blocks.append((rows, torch.from_numpy(nodes), mask))

    def keep(self, nodes: Sequence[int]) -> None:
        kept = torch.tensor(nodes)
        for store in self.stores:
            store[: len(nodes)] = store.index_select(0, kept)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
        """Takes (head, node, width), and gives (node, head, width)."""
        heads, size, width = key.shape
        store = self._write(torch.cat([key, value], -1).transpose(0, 1))
        # Query heads that share a key head become rows of one product, so the keys are read once.
        query = query.unflatten(0, (heads, -1)).transpose(1, 2).contiguous()
        group, parts = query.shape[2], []
        for rows, nodes, mask in self._blocks:
            seen = store.index_select(0, nodes).transpose(0, 1)[None]
            parts.append(
                torch.nn.functional.scaled_dot_product_attention(
                    query[None, :, rows].flatten(2, 3),
                    seen[..., :width],
                    seen[..., width:],
                    mask.repeat_interleave(group, 0),
                    scale=scale,
                )[0]
            )
        return torch.cat(parts, 1).view(heads, size, group, -1).transpose(0, 1).flatten(1, 2)

    def _write(self, entries: torch.Tensor) -> torch.Tensor:
        # Stores go by the order of calls, because a layer may attend twice or be run twice.
        turn, start, end = self._turn, self._start, self._start + len(entries)
        self._turn += 1
        if turn == len(self.stores):
            self.stores.append(entries[:0])
        if end > len(self.stores[turn]):
            grown = entries.new_empty(2 * end, *entries.shape[1:])
            grown[:start] = self.stores[turn][:start]
            self.stores[turn] = grown
        self.stores[turn][start:end] = entries
        return self.stores[turn]


def _cut(visible: NDArray[np.bool_]) -> Iterator[slice]:
    """Runs of rows that share most of their ancestors, such as a piece of a prompt or the samples of one."""

    def cost(rows: int, keys: NDArray[np.bool_]) -> int:
        return _BLOCK_COST + (_GATHER_COST + rows) * int(np.count_nonzero(keys))

    first, union = 0, visible[0]
    for row in range(1, len(visible)):
        size, merged = row - first, union | visible[row]
        before = cost(size, union)
        # A row joins if it costs no more there than the block's average row, nor than it would alone.
        if cost(size + 1, merged) - before > min(before / size, cost(1, visible[row])):
            yield slice(first, row)
            first, merged = row, visible[row]
        union = merged
    yield slice(first, len(visible))


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("the model makes a mask of its own")
    return tree_attention.attend(query[0], key[0], value[0], scaling)[None].contiguous(), None


transformers.AttentionInterface.register(NAME, _attend)
