"""Lays samples out as prefix trees, and reads the trainer's logprobs off them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tokenwire.core import PrefixTree
from tokenwire.core._tree import cut_to_budget
from tokenwire.rollouts._sample import Sample
from tokenwire.trainer._in_place import logprobs_at

Pick = tuple[Sample, Sequence[int]]
"""A sample, and the ascending positions whose logprobs are wanted. There is at least one, and none is 0."""

_CHUNKS_KEPT = 2  # with more, logits are made again for the backward pass


class _Read(NamedTuple):
    row: int
    target: int
    kept: Sequence[int]


class MicroBatch:
    """One tree. Samples that meet in a node at one temperature share a row of logits."""

    def __init__(self, picks: Sequence[Pick]) -> None:
        self.picks = picks
        self.tree = PrefixTree()
        rows: dict[tuple[int, float], int] = {}
        self._reads: list[_Read] = []
        for sample, positions in picks:
            path = self.tree.add(_context(sample, positions))
            for t in positions:
                row = rows.setdefault((path[t - 1], sample.temperature), len(rows))
                self._reads.append(_Read(row, sample.token_ids[t], sample.kept.get(t, ())))
        self.nodes = [node for node, _ in rows]
        self._temperatures = [temperature for _, temperature in rows]

    def logprobs(self, states: Tensor, head: Callable[[Tensor], Tensor], chunk: int) -> Tensor:
        """For the picked positions, end to end. `states` has a row for each of `nodes`, and `head` makes logits of it.

        Only `chunk` rows are logits at one time.
        """
        pieces, parts = states.split(chunk), []
        members: list[list[int]] = [[] for _ in pieces]
        for index, read in enumerate(self._reads):
            members[read.row // chunk].append(index)
        for number, (piece, own) in enumerate(zip(pieces, members, strict=True)):
            work = partial(self._read, head, number * chunk, [self._reads[index] for index in own])
            again = len(pieces) > _CHUNKS_KEPT and torch.is_grad_enabled()
            parts.append(
                checkpoint(work, piece, use_reentrant=False, preserve_rng_state=False) if again else work(piece)
            )
        return torch.cat(parts)[torch.tensor([index for own in members for index in own]).argsort().to(states.device)]

    def _read(self, head: Callable[[Tensor], Tensor], first: int, reads: Sequence[_Read], states: Tensor) -> Tensor:
        logits = head(states)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if set(temperatures := self._temperatures[first : first + len(states)]) != {1}:
            logits = logits / logits.new_tensor(temperatures)[:, None]
        width = max(len(read.kept) for read in reads)
        table = [[read.row - first, read.target, *read.kept, *[-1] * (width - len(read.kept))] for read in reads]
        rows, ids = torch.tensor(table, device=logits.device).tensor_split([1], dim=1)
        picked = logprobs_at(logits, rows, ids)
        if not width:
            return picked[:, 0]
        # Where the sampler kept only some tokens, a logprob is among those.
        cut = ids[:, 1] >= 0
        mass = picked[:, 1:].masked_fill((ids[:, 1:] < 0) & cut[:, None], -torch.inf).logsumexp(-1)
        return picked[:, 0] - mass * cut


def deal(picks: Sequence[Pick], budget: int, ranks: int, *, trees: bool) -> list[list[list[Pick]]]:
    """Rounds of one micro-batch for each rank. In the last round some may be empty."""
    contexts = [_context(*pick) for pick in picks]
    groups = cut_to_budget(contexts, budget) if trees else [[index] for index in range(len(picks))]
    while len(groups) < min(ranks, len(picks)) and budget > 1:
        budget //= 2
        groups = cut_to_budget(contexts, budget)
    groups += [[]] * (-len(groups) % ranks)
    return [
        [[picks[index] for index in group] for group in groups[at : at + ranks]] for at in range(0, len(groups), ranks)
    ]


def _context(sample: Sample, positions: Sequence[int]) -> list[int]:
    """The tokens that must be run. The last one wanted is only predicted."""
    return sample.token_ids[: positions[-1]]
