"""What each route of the render service does, apart from HTTP."""

import hashlib
import json
import logging
from datetime import date
from functools import lru_cache, partial

from renderers import BaseRendererConfig, GptOssRendererConfig

from tokenwire.core import InputError, ParsedMessage, ParsedToolCall, RenderInfo
from tokenwire.core._render_api import (
    ConfigRequest,
    DetokenizeRequest,
    ParseRequest,
    RenderRequest,
    Text,
    TokenIds,
    TokenizeRequest,
)
from tokenwire.core._renderer import dump_renderer, family_name
from tokenwire.models._files import fetch
from tokenwire.services.render._families import Renderer, build_renderer, infer_family
from tokenwire.services.render._tokenizer import Tokenizer

log = logging.getLogger(__name__)


class RenderService:
    def __init__(self, model: str, renderer: BaseRendererConfig | None) -> None:
        self._tokenizer = Tokenizer(model, fetch(model, weights=False))
        self._build = lru_cache(maxsize=32)(partial(build_renderer, self._tokenizer))
        self._started_on = date.today().isoformat()
        if renderer is None:
            renderer = infer_family(self._tokenizer)
            log.info("The renderer is %s, inferred from the chat template", family_name(renderer))
        self._default = renderer
        self._select(ConfigRequest())  # a renderer that does not fit the model fails now, not at the first request

    def config(self, request: ConfigRequest) -> RenderInfo:
        config, renderer = self._select(request)
        tokenizer = self._tokenizer
        identity = json.dumps([tokenizer.fingerprint, tokenizer.chat_template, dump_renderer(config)], sort_keys=True)
        return RenderInfo(
            model=tokenizer.name_or_path,
            renderer=config,
            fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
            tokenizer_fingerprint=tokenizer.fingerprint,
            stop_token_ids=renderer.get_stop_token_ids(),
            pad_id=tokenizer.pad_token_id,
        )

    def render(self, request: RenderRequest) -> TokenIds:
        config, renderer = self._select(request)
        messages = [{"content": "", **message.model_dump(exclude_none=True)} for message in request.messages]
        # gpt-oss encodes with openai-harmony, which cannot take our tokenizer's marks.
        if not (request.allow_control_tokens or isinstance(config, GptOssRendererConfig)):
            for message in messages:
                if message["role"] != "assistant":
                    message["content"] = self._tokenizer.keep_as_text(message["content"])
        try:
            ids = renderer.render_ids(
                messages, tools=request.tools, add_generation_prompt=request.add_generation_prompt
            )
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
            raise InputError(f"{family_name(config)} cannot render these messages and tools: {error!r}") from None
        return TokenIds(token_ids=ids)

    def parse(self, request: ParseRequest) -> ParsedMessage:
        _, renderer = self._select(request)
        self._check_ids("prompt_ids", request.prompt_ids or [])
        unknown_ids = self._check_ids("token_ids", request.token_ids)
        parsed = renderer.parse_response(request.token_ids, tools=request.tools, prompt_ids=request.prompt_ids)
        return ParsedMessage(
            content=parsed.content,
            reasoning_content=parsed.reasoning_content,
            tool_calls=[
                ParsedToolCall(name=call.name, arguments=call.arguments, status=call.status.value, raw=call.raw)
                if isinstance(call.name, str | None)
                else ParsedToolCall(name=None, arguments=None, status="malformed_structure", raw=call.raw)
                for call in parsed.tool_calls
            ],
            unknown_ids=unknown_ids,
        )

    def tokenize(self, request: TokenizeRequest) -> TokenIds:
        return TokenIds(token_ids=self._tokenizer.encode(request.text))

    def detokenize(self, request: DetokenizeRequest) -> Text:
        unknown_ids = self._check_ids("token_ids", request.token_ids)
        return Text(text=self._tokenizer.decode(request.token_ids), unknown_ids=unknown_ids)

    def _select(self, request: ConfigRequest) -> tuple[BaseRendererConfig, Renderer]:
        config = request.renderer or self._default
        if isinstance(config, GptOssRendererConfig) and config.conversation_start_date is None:
            # Left open, the date in the prompt would change under a run at midnight.
            config = config.model_copy(update={"conversation_start_date": self._started_on})
        return config, self._build(config)

    def _check_ids(self, param: str, ids: list[int]) -> list[int]:
        """Refuse ids that the model does not have, and return those that it has without any text."""
        limit = self._tokenizer.id_limit
        for index, token in enumerate(ids):
            if token >= limit:
                raise InputError(f"{param}.{index} is past the vocabulary, whose ids end at {limit - 1}.", param=param)
        return sorted(token for token in set(ids) if not self._tokenizer.has_text(token))
