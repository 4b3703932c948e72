"""Builds the renderer that a config names, and finds the family of a model that has none named."""

from typing import Protocol

import renderers
from renderers import BaseRendererConfig, ParsedResponse

from tokenwire.core import ChatMLRendererConfig, InputError, Message, Tool
from tokenwire.core._renderer import RENDERER_FAMILIES, family_name
from tokenwire.services.render._chatml import ChatMLRenderer
from tokenwire.services.render._template import apply_template
from tokenwire.services.render._tokenizer import Tokenizer


class Renderer(Protocol):
    """The part of `renderers.Renderer` that the service uses."""

    def render_ids(
        self, messages: list[Message], *, tools: list[Tool] | None, add_generation_prompt: bool
    ) -> list[int]: ...

    def parse_response(
        self, token_ids: list[int], *, tools: list[Tool] | None, prompt_ids: list[int] | None
    ) -> ParsedResponse: ...

    def get_stop_token_ids(self) -> list[int]: ...


def build_renderer(tokenizer: Tokenizer, config: BaseRendererConfig) -> Renderer:
    try:
        if isinstance(config, ChatMLRendererConfig):
            return ChatMLRenderer(tokenizer)
        return renderers.create_renderer(tokenizer, config)  # type: ignore[arg-type, return-value]
    except Exception as error:  # the library reports a missing control token by assert, among other ways
        message = f"renderer {family_name(config)} cannot be used with {tokenizer.name_or_path}: {error}"
        raise InputError(message, param="renderer") from None


_TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds one.",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]},
    },
}
_CALL = {"type": "function", "id": "call-1", "function": {"name": "add", "arguments": {"x": 1}}}
_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "What follows 1?"}
_PROBES: list[tuple[list[Message], list[Tool] | None]] = [
    ([_USER], None),
    ([_SYSTEM, _USER, {"role": "assistant", "content": "2", "reasoning_content": "Count."}, _USER], None),
    (
        [
            _SYSTEM,
            _USER,
            {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [_CALL]},
            {"role": "tool", "content": "2", "tool_call_id": "call-1"},
        ],
        [_TOOL],
    ),
]


def infer_family(tokenizer: Tokenizer) -> BaseRendererConfig:
    """The one family that gives the same ids as the model's chat template on every probe."""
    texts = [apply_template(tokenizer, messages, tools) for messages, tools in _PROBES]
    expected = [None if text is None else tokenizer.encode(text) for text in texts]
    # gpt-oss follows openai-harmony, not its template, and building it downloads a vocabulary.
    configs = [family() for name, family in RENDERER_FAMILIES.items() if name != "gpt-oss"]
    fits = [config for config in configs if _probe(tokenizer, config) == expected]
    if len(fits) == 1:
        return fits[0]
    if fits:
        evidence = f"its chat template fits {', '.join(map(family_name, fits))} alike"
    else:
        evidence = "its chat template fits no family" if tokenizer.chat_template else "it has no chat template"
    raise InputError(
        f"The renderer of {tokenizer.name_or_path} cannot be inferred: {evidence}. Name it with --renderer, or as "
        f"`name` under [renderer] in a recipe. The families: {', '.join(RENDERER_FAMILIES)}.",
        param="renderer",
    )


def _probe(tokenizer: Tokenizer, config: BaseRendererConfig) -> list[list[int]] | None:
    probes = _PROBES
    if isinstance(config, ChatMLRendererConfig):
        # It refuses tools and reasoning, so it fits a template that ignores them.
        probes = [([{"role": m["role"], "content": m["content"]} for m in messages], None) for messages, _ in probes]
    try:
        renderer = build_renderer(tokenizer, config)
        return [renderer.render_ids(messages, tools=tools, add_generation_prompt=True) for messages, tools in probes]
    except (ValueError, AssertionError):
        return None
