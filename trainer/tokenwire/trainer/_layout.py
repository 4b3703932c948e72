"""Lays samples out as prefix trees, and reads the trainer's logprobs off them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokenwire.core import PrefixTree
from tokenwire.core._tree import cut_to_budget
from tokenwire.models._causal import CausalModel
from tokenwire.rollouts._sample import Sample

Pick = tuple[Sample, Sequence[int]]
"""A sample, and the ascending positions whose logprobs are wanted. There is at least one, and none is 0."""


class MicroBatch:
    """One tree. Samples that meet in a node at one temperature share a row of logits."""

    def __init__(self, picks: Sequence[Pick]) -> None:
        self.picks = picks
        self.tree = PrefixTree()
        self._row_of: dict[tuple[int, float], int] = {}
        self._rows: list[int] = []
        self._targets: list[int] = []
        self._kept: dict[int, Sequence[int]] = {}
        for sample, positions in picks:
            path = self.tree.add(_context(sample, positions))
            for t in positions:
                if t in sample.kept:
                    self._kept[len(self._rows)] = sample.kept[t]
                self._rows.append(self._row_of.setdefault((path[t - 1], sample.temperature), len(self._row_of)))
                self._targets.append(sample.token_ids[t])

    def logprobs(self, model: CausalModel) -> Tensor:
        """For the picked positions, end to end. Where the sampler kept only some tokens, they are among those."""
        nodes, temperatures = zip(*self._row_of, strict=True)
        logits = model.logits(self.tree, nodes)
        everything = (logits / logits.new_tensor(temperatures)[:, None]).log_softmax(-1)
        logprobs = everything[self._rows, self._targets]
        if not self._kept:
            return logprobs
        mass = kept_mass(everything, [self._rows[index] for index in self._kept], list(self._kept.values()))
        return logprobs.index_add(0, torch.tensor(list(self._kept), device=mass.device), mass, alpha=-1)


def kept_mass(logprobs: Tensor, rows: Sequence[int], kept: Sequence[Sequence[int]]) -> Tensor:
    """For each row, the log of the probability that its kept ids have together."""
    width = max(map(len, kept))
    ids = torch.tensor([[*each, *[-1] * (width - len(each))] for each in kept], device=logprobs.device)
    picked = logprobs[torch.tensor(rows, device=logprobs.device)[:, None], ids]
    return picked.masked_fill(ids < 0, -torch.inf).logsumexp(-1)


def micro_batches(picks: Sequence[Pick], model: CausalModel, budget: int) -> Iterator[MicroBatch]:
    if model.no_tree_reason:
        groups = [[index] for index in range(len(picks))]
    else:
        groups = cut_to_budget([_context(*pick) for pick in picks], budget)
    return (MicroBatch([picks[index] for index in group]) for group in groups)


def _context(sample: Sample, positions: Sequence[int]) -> list[int]:
    """The tokens that must be run. The last one wanted is only predicted."""
    return sample.token_ids[: positions[-1]]
