"""Plain ChatML, which no family of the library fits."""

import re

from renderers import ParsedResponse

from tokenwire.core import InputError, Message, Tool
from tokenwire.services.render._template import apply_template
from tokenwire.services.render._tokenizer import Tokenizer

_START, _END = "<|im_start|>", "<|im_end|>"


class ChatMLRenderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if None in tokenizer.convert_tokens_to_ids([_START, _END]):
            raise ValueError(f"its vocabulary lacks {_START} or {_END}")
        self._tokenizer = tokenizer
        self._end_id: int = tokenizer.convert_tokens_to_ids(_END)
        probe = apply_template(tokenizer, [{"role": "user", "content": ""}]) or ""
        default_system = re.match(rf"{re.escape(_START)}system\n.*?{re.escape(_END)}\n", probe, re.DOTALL)
        self._default_system_turn = default_system[0] if default_system else ""

    def render_ids(
        self, messages: list[Message], *, tools: list[Tool] | None = None, add_generation_prompt: bool = False
    ) -> list[int]:
        _refuse_unwritable(messages, tools)
        turns = [] if messages[0]["role"] == "system" else [self._default_system_turn]
        turns += [f"{_START}{message['role']}\n{message['content']}{_END}\n" for message in messages]
        if add_generation_prompt:
            turns.append(f"{_START}assistant\n")
        # In one piece: the newline after a role merges with whitespace at the start of the content.
        return self._tokenizer.encode("".join(turns))

    def parse_response(
        self, token_ids: list[int], *, tools: list[Tool] | None = None, prompt_ids: list[int] | None = None
    ) -> ParsedResponse:
        _refuse_unwritable([], tools)
        end = token_ids.index(self._end_id) if self._end_id in token_ids else len(token_ids)
        return ParsedResponse(content=self._tokenizer.decode(token_ids[:end]))

    def get_stop_token_ids(self) -> list[int]:
        return [self._end_id]


def _refuse_unwritable(messages: list[Message], tools: list[Tool] | None) -> None:
    """The template would drop these without a word."""
    given = {"tools": tools}
    for index, message in enumerate(messages):
        given |= {f"messages.{index}.{field}": message.get(field) for field in ("tool_calls", "reasoning_content")}
    for param, value in given.items():
        if value:
            raise InputError(f"chatml has no format for {param}. Leave it out, or use a model that has.", param=param)
