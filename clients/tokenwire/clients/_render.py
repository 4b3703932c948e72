"""The render service's client."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from tokenwire.clients._base import ServiceClient
from tokenwire.core import Message, ParsedMessage, RendererConfig, RenderInfo, Tool
from tokenwire.core._render_api import Text, TokenIds
from tokenwire.core._renderer import dump_renderer

_Reply = TypeVar("_Reply", bound=BaseModel)


class RenderClient(ServiceClient):
    """Messages and text to token ids, and back. A `renderer` replaces the server's for that call."""

    _role = "render service"

    async def config(self, *, renderer: RendererConfig | None = None) -> RenderInfo:
        return await self._post("/config", RenderInfo, renderer)

    async def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        add_generation_prompt: bool = True,
        allow_control_tokens: bool = False,
        renderer: RendererConfig | None = None,
    ) -> list[int]:
        options = {"add_generation_prompt": add_generation_prompt, "allow_control_tokens": allow_control_tokens}
        return (await self._post("/render", TokenIds, renderer, messages=messages, tools=tools, **options)).token_ids

    async def parse(
        self,
        token_ids: Sequence[int],
        *,
        prompt_ids: Sequence[int] | None = None,
        tools: Sequence[Tool] | None = None,
        renderer: RendererConfig | None = None,
    ) -> ParsedMessage:
        """Pass `prompt_ids` where you have them: a prompt may already have opened the reasoning block."""
        return await self._post(
            "/parse", ParsedMessage, renderer, token_ids=token_ids, prompt_ids=prompt_ids, tools=tools
        )

    async def tokenize(self, text: str) -> list[int]:
        return (await self._post("/tokenize", TokenIds, None, text=text)).token_ids

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return (await self._post("/detokenize", Text, None, token_ids=token_ids)).text

    async def _post(self, path: str, reply: type[_Reply], renderer: RendererConfig | None, **body: Any) -> _Reply:
        if renderer is not None:
            body["renderer"] = dump_renderer(renderer)
        return await self._peer.call("POST", path, reply, body)
