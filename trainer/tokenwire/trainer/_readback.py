"""Proves that what is pushed is what is sampled from.

A step's change hides in 16-bit noise, and the first push equals what the server already has. So the trainer pushes
weights that are changed enough to show, and then the real ones, and compares logprobs after each. The change negates
some columns of every matrix, which needs no copy and undoes itself exactly.
"""

import asyncio
import math
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from tokenwire.clients import PolicyPool
from tokenwire.clients._model import Sampled
from tokenwire.clients._replica import Replica
from tokenwire.core import MismatchError, PrefixTree, SamplingParams, ServiceError
from tokenwire.core._tasks import gather
from tokenwire.models._causal import CausalModel
from tokenwire.rollouts._config import REPLAY_TOP_K
from tokenwire.trainer._checks import Served
from tokenwire.trainer._layout import kept_mass

_COLUMNS = (..., slice(None, None, 16))
_PROMPT_TOKENS = 300  # two of vLLM's largest cache blocks, and some
_SAMPLING = SamplingParams(max_tokens=24, temperature=1.5, seed=0, ignore_eos=True)
# Of the mean difference between logprobs, by served dtype.
_NOISE = {"F32": 2e-3, "F16": 0.1, "BF16": 0.4}


class ReadBack:
    def __init__(
        self, model: CausalModel, pool: PolicyPool, served: Served, max_mismatch: float | None, *, replay: bool
    ) -> None:
        # A vLLM that returns the tokens which it kept takes no request without top-k.
        self._sampling = _SAMPLING.model_copy(update={"top_k": REPLAY_TOP_K if replay else 0})
        self._model, self._pool, self._dtype = model, pool, served.dtype
        self._salt = secrets.token_hex(8)
        self._noise = max(_NOISE[served.dtype], math.sqrt(2 * (max_mismatch or 0)))  # mismatch_kl is half its square
        length = min(_PROMPT_TOKENS, (served.context or 2**30) - _SAMPLING.max_tokens)
        self._prompt = random.Random(0).choices(range(min(model.config.vocab_size, 20_000)), k=length)
        self._last: dict[Replica, Sampled] = {}

    async def prove(self, version: str) -> int:
        """Leaves the model's weights published as `version`. Returns how many replicas it has proved."""
        self._last = await self._sample(self._pool.alive)  # which also fills the prefix cache
        self._negate()
        try:
            await self._publish_and_compare(f"{version}-probe")
        finally:
            self._negate()
        await self._publish_and_compare(version)
        return len(self._last)

    async def _publish_and_compare(self, version: str) -> None:
        await self._pool.publish(self._model.weights(self._dtype), version=version)
        samples = await self._sample(self._pool.in_sync)
        if not samples:
            await self._pool.sample(self._prompt, self._sampling, self._salt)  # waits for one, or raises the cause
            samples = await self._sample(self._pool.in_sync)
        if not samples:
            raise ServiceError("No policy server has stayed up for long enough to read a push back.")
        for replica, sample in samples.items():
            if fault := await self._fault(replica, sample):
                raise MismatchError(f"The policy server at {replica.url} {fault}")
        self._last = samples

    async def _sample(self, replicas: list[Replica], salt: str = "") -> dict[Replica, Sampled]:
        """A replica that fails or restarts is passed over: the check at each step will cover it."""
        samples = {}

        async def ask(replica: Replica) -> None:
            version = replica.version
            with suppress(ServiceError):
                (sample,) = await replica.guard(replica.model.sample(self._prompt, self._sampling, self._salt + salt))
                if version in (None, *(span.version for span in sample.weight_versions)):
                    samples[replica] = sample

        await gather(map(ask, replicas))
        return samples

    async def _fault(self, replica: Replica, sample: Sampled) -> str | None:
        errors = await asyncio.to_thread(self._errors, sample)
        likeliest, noise = min(errors, key=errors.__getitem__), self._noise
        if errors["right"] < noise and errors[likeliest] > errors["right"] / 2:
            return None
        evidence = f"Its logprobs are {errors['right']:.2g} from the trainer's, on average."
        if likeliest == "untempered" and errors[likeliest] < noise:
            return (
                f"gives logprobs that ignore the temperature. {evidence} vLLM needs --logprobs-mode processed_logprobs."
            )
        if likeliest == "old head" and errors[likeliest] < noise:
            return f"has a stale output head: it took the pushed weights, but not for its tied lm_head. {evidence}"
        for fresh in (await self._sample([replica], salt=secrets.token_hex(8))).values():
            if (await asyncio.to_thread(self._errors, fresh))["right"] < noise:
                return f"has a stale prefix cache: after a push it reuses what the old weights computed. {evidence}"
        if (last := self._last.get(replica)) and _distance(last.logprobs, sample.logprobs) < noise:
            return f"has ignored a push: it acknowledged new weights, and samples as it did before. {evidence}"
        return (
            f"does not compute what the trainer does. {evidence} It has another model config, or took only a part "
            "of the push. If this is rounding, raise policy.max_mismatch."
        )

    @torch.no_grad()
    def _errors(self, sample: Sampled) -> dict[str, float]:
        """How far the server's logprobs are from those that it would give if it were right, or had a known fault."""
        tree = PrefixTree()
        nodes = tree.add(sample.prompt_ids + sample.completion_ids[:-1])[len(sample.prompt_ids) - 1 :]

        def error(logits: torch.Tensor, temperature: float = _SAMPLING.temperature) -> float:
            everything = (logits / temperature).log_softmax(-1)
            logprobs = everything[range(len(nodes)), sample.completion_ids]
            if sample.sampling_mask:
                logprobs -= kept_mass(everything, range(len(nodes)), sample.sampling_mask)
            return _distance(logprobs.tolist(), sample.logprobs)

        logits = self._model.logits(tree, nodes)
        with self._head_of_the_other_weights():
            stale = self._model.logits(tree, nodes)
        return {"right": error(logits), "untempered": error(logits, 1.0), "old head": error(stale)}

    @torch.no_grad()
    def _negate(self) -> None:
        for parameter in self._model.module.parameters():
            if parameter.ndim > 1:
                parameter[_COLUMNS].neg_()

    @contextmanager
    def _head_of_the_other_weights(self) -> Iterator[None]:
        """Negating the head's inputs is negating its columns, and leaves a tied embedding as it is."""

        def negate(_: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden = inputs[0].clone()
            hidden[_COLUMNS].neg_()
            return (hidden, *inputs[1:])

        with self._model.module.get_output_embeddings().register_forward_pre_hook(negate):
            yield


def _distance(ours: list[float], theirs: list[float]) -> float:
    return sum(abs(a - b) for a, b in zip(ours, theirs, strict=False)) / len(ours)
