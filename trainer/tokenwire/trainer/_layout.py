"""Lays samples out as prefix trees, and reads the trainer's logprobs off them."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from tokenwire.core import PrefixTree
from tokenwire.core._tree import cut_to_budget
from tokenwire.models._causal import CausalModel
from tokenwire.rollouts._trace import Sample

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
        for sample, positions in picks:
            path = self.tree.add(_context(sample, positions))
            for t in positions:
                self._rows.append(self._row_of.setdefault((path[t - 1], sample.temperature), len(self._row_of)))
                self._targets.append(sample.token_ids[t])

    def logprobs(self, model: CausalModel) -> Tensor:
        """For the picked positions, end to end."""
        nodes, temperatures = zip(*self._row_of, strict=True)
        logits = model.logits(self.tree, nodes)
        return (logits / logits.new_tensor(temperatures)[:, None]).log_softmax(-1)[self._rows, self._targets]


def micro_batches(picks: Sequence[Pick], model: CausalModel, budget: int) -> Iterator[MicroBatch]:
    if model.no_tree_reason:
        groups = [[index] for index in range(len(picks))]
    else:
        groups = cut_to_budget([_context(*pick) for pick in picks], budget)
    return (MicroBatch([picks[index] for index in group]) for group in groups)


def _context(sample: Sample, positions: Sequence[int]) -> list[int]:
    """The tokens that must be run. The last one wanted is only predicted."""
    return sample.token_ids[: positions[-1]]
