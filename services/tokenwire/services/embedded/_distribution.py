"""The distribution of one next token."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire.core._generate_api import TokenLogprob

_LEAST_LOGPROB = -9999.0  # what vLLM sends for minus infinity, which JSON lacks
_BLOCK = 256


class Distribution:
    """Logits after temperature, top-k and top-p, in that order. Temperature 0 is greedy, with untempered logprobs."""

    def __init__(self, logits: torch.Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> None:
        self._greedy = temperature == 0
        logits = logits.float()
        if not self._greedy:
            logits = _truncate(logits / temperature, top_k, top_p)
        # On a CPU, `log_softmax` keeps a running sum that rounds the rare tokens away: 2e-4 of a 150k vocabulary.
        shifted = logits - logits.amax()
        self._logprobs: NDArray[np.float32] = shifted.sub_(shifted.exp().sum().log()).cpu().numpy()

    def draw(self, rng: np.random.Generator) -> int:
        if self._greedy:
            return int(self._logprobs.argmax())
        # A block of ids first and then one of them, which takes a hundredth of the random numbers.
        first = _BLOCK * _race(self._block_masses, rng)
        return first + _race(np.exp(self._logprobs[first : first + _BLOCK]), rng)

    def describe(self, token: int, alternatives: int) -> list[TokenLogprob]:
        """`token`, then those of the `alternatives` likeliest tokens that are not it."""
        count = min(alternatives, len(self._logprobs))
        likeliest = torch.from_numpy(self._logprobs).topk(count).indices.tolist() if count else []
        return [self._entry(each) for each in dict.fromkeys([token, *likeliest])]

    @cached_property
    def kept(self) -> list[int]:
        """The ids that the logprobs are normalized over, in ascending order."""
        return np.flatnonzero(self._logprobs > -np.inf).tolist()

    @cached_property
    def _block_masses(self) -> NDArray[np.float32]:
        return np.add.reduceat(np.exp(self._logprobs), np.arange(0, len(self._logprobs), _BLOCK))

    def _entry(self, token: int) -> TokenLogprob:
        logprob = self._logprobs[token]
        rank = 1 + int(np.count_nonzero(self._logprobs > logprob))
        return TokenLogprob(token_id=token, logprob=max(float(logprob), _LEAST_LOGPROB), rank=rank)


def _race(weights: NDArray[np.float32], rng: np.random.Generator) -> int:
    """Rounding differs from batch to batch. A race of exponentials then changes a seed's draw only in a near tie,
    whereas with a cumulative sum every rare token's slot would shift."""
    return int((weights / rng.standard_exponential(len(weights))).argmax())


def _truncate(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    """As in vLLM without Triton: ties with the k-th token stay, and top-p is a share of what top-k has left."""
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        left = (logits > -torch.inf).nonzero()[:, 0]  # sorting a whole vocabulary takes milliseconds
        probs, order = logits[left].softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, left[order[1:][probs.cumsum(0)[:-1] >= top_p]], -torch.inf)
    return logits
