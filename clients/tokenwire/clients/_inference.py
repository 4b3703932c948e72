"""Messages in, exact tokens out: the render service and a model server behind one client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import httpx

from tokenwire.clients._model import ModelClient, Sampled
from tokenwire.clients._render import RenderClient
from tokenwire.core import (
    Bridged,
    Include,
    Message,
    ParsedMessage,
    RendererConfig,
    RenderInfo,
    SamplingParams,
    Tool,
    parse_renderer,
)
from tokenwire.core._tasks import gather


@dataclass(frozen=True, kw_only=True)
class Completion(Sampled):
    """The ids that were sampled, and what they say. Train on the ids: `message` may encode to others."""

    message: ParsedMessage


class InferenceClient:
    """Use it with `async with`, which waits up to `ready_timeout` seconds for both services.

    `renderer` defaults to the render service's own. Either way it goes with every request, so a service that
    restarts with another default cannot change the ids. `timeout` is the deadline of one call.
    """

    def __init__(
        self,
        render_url: str,
        model_url: str,
        *,
        renderer: RendererConfig | None = None,
        api_key: str | None = None,
        timeout: float = 600.0,
        ready_timeout: float = 600.0,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._wanted = None if renderer is None else parse_renderer(renderer)
        self._ready_timeout = ready_timeout
        self._info: RenderInfo | None = None
        self._render = RenderClient(render_url, api_key=api_key, timeout=timeout, transport=transport)
        self._model = ModelClient(model_url, api_key=api_key, timeout=timeout, transport=transport)

    async def __aenter__(self) -> Self:
        try:
            await gather(client.wait_ready(self._ready_timeout) for client in (self._render, self._model))
            self._info = await self._render.config(renderer=self._wanted)
            await self._model.card()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._render.aclose()
        await self._model.aclose()

    @property
    def render_info(self) -> RenderInfo:
        if self._info is None:
            raise RuntimeError("This InferenceClient is not connected. Use it as `async with InferenceClient(...)`.")
        return self._info

    @property
    def renderer(self) -> RendererConfig:
        """The typed config that the render service uses for this client."""
        return self.render_info.renderer

    async def render(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] | None = None, add_generation_prompt: bool = True
    ) -> list[int]:
        return await self._render.render(
            messages, tools=tools, add_generation_prompt=add_generation_prompt, renderer=self.renderer
        )

    async def bridge(
        self,
        completion: Completion,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        include: Sequence[Include] = (),
    ) -> Bridged:
        """The prompt to `sample` next, when `messages` follow `completion`. It starts with that one's exact ids."""
        return await self._render.bridge(
            completion.prompt_ids,
            completion.completion_ids,
            messages,
            tools=tools,
            include=include,
            renderer=self.renderer,
        )

    async def generate(
        self,
        messages: Sequence[Message],
        sampling: SamplingParams,
        *,
        tools: Sequence[Tool] | None = None,
        cache_salt: str | None = None,
    ) -> list[Completion]:
        """`sampling.n` replies to a conversation."""
        return await self.sample(await self.render(messages, tools=tools), sampling, tools=tools, cache_salt=cache_salt)

    async def sample(
        self,
        prompt_ids: Sequence[int],
        sampling: SamplingParams,
        *,
        tools: Sequence[Tool] | None = None,
        cache_salt: str | None = None,
    ) -> list[Completion]:
        """`generate` for a prompt that is already ids. The renderer's stop tokens are added to those of `sampling`."""
        stops = sorted({*sampling.stop_token_ids, *self.render_info.stop_token_ids})
        samples = await self._model.sample(
            prompt_ids, sampling.model_copy(update={"stop_token_ids": stops}), cache_salt
        )
        distinct = {tuple(sample.completion_ids): sample for sample in samples}
        parsed = await gather(
            self._render.parse(ids, prompt_ids=sample.prompt_ids, tools=tools, renderer=self.renderer)
            for ids, sample in distinct.items()
        )
        messages = dict(zip(distinct, parsed, strict=True))
        return [Completion(**vars(sample), message=messages[tuple(sample.completion_ids)]) for sample in samples]

    async def score(self, token_ids: Sequence[int], *, cache_salt: str | None = None) -> list[float]:
        """The untempered logprob of each token given those before it. The first has none, and gets 0."""
        return await self._model.score(token_ids, cache_salt)
