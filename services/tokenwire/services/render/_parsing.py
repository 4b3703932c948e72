"""Sampled ids as a message. A model can write anything, and every attempt at a call comes back with a status."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import renderers
from pydantic_core import from_json
from renderers import ParsedResponse, ToolCallParseStatus

from tokenwire.core import InputError, ParsedMessage, ParsedToolCall, Tool
from tokenwire.core._limits import MOST_NESTING, too_deep
from tokenwire.core._messages import function_of
from tokenwire.services.render._families import Family
from tokenwire.services.render._guard import MARK
from tokenwire.services.render._tokenizer import Job

_BRACKETS_AND_LONG_NUMBERS = re.compile(r"[\[\]{}]|(?<!\d)\d{1000,}")
_KEPT_NEWLINES = 4


def parse(family: Family, ids: list[int], prompt_ids: list[int] | None, tools: list[Tool] | None) -> ParsedMessage:
    def attempt(edit: Callable[[str], str], tools: list[Tool] | None) -> ParsedResponse | None:
        with Job(edit_decoded=edit) as job, suppress(RecursionError, ValueError, TypeError, AttributeError, KeyError):
            short_ids, short_prompt = shorten(family, job, ids), prompt_ids and shorten(family, job, prompt_ids)
            return family.renderer.parse_response(short_ids, tools=tools or None, prompt_ids=short_prompt)
        return None

    as_written = attempt(str, tools)
    parsed = as_written or attempt(_defuse, tools)
    if parsed is None:
        if tools and attempt(_defuse, None):
            raise InputError(f"tools has parameters that {family.name} cannot read as a JSON Schema.", param="tools")
        whole = family.tokenizer.vocabulary.decode(ids)
        call = renderers.ParsedToolCall(whole, status=ToolCallParseStatus.MALFORMED_STRUCTURE)
        parsed = ParsedResponse("", tool_calls=[call])
    names = {function_of(tool)["name"] for tool in tools or []}
    reasoning = parsed.reasoning_content
    return ParsedMessage(
        content=_clean(parsed.content),
        reasoning_content=reasoning and _clean(reasoning),
        tool_calls=[_judge(call, names, defused=as_written is None) for call in parsed.tool_calls],
    )


def shorten(family: Family, job: Job, ids: list[int]) -> list[int]:
    """Folds the runs on which the library's parsers take quadratic time."""
    vocabulary = family.tokenizer.vocabulary
    if len(ids) < 256 or not family.takes_shorthand:
        return ids
    if family.name == "deepseek-v4":  # decodes every prefix of the text between its control tokens
        markers = {token for text, token in vocabulary.added_ids.items() if "DSML" not in text}
        return job.fold(ids, lambda token: token not in markers, keep=0)
    return job.fold(ids, vocabulary.is_newlines, keep=_KEPT_NEWLINES)


def _defuse(text: str) -> str:
    """Python's JSON parser crashes on deep nesting and on huge numbers. With a mark there, it reports bad JSON."""
    depth = 0

    def visit(found: re.Match[str]) -> str:
        nonlocal depth
        if found[0] in "]}":
            depth = max(depth - 1, 0)
            return found[0]
        depth += found[0] in "[{"
        return MARK + found[0] if depth > 2 * MOST_NESTING or len(found[0]) > 1 else found[0]

    return _BRACKETS_AND_LONG_NUMBERS.sub(visit, text)


def _clean(text: str) -> str:
    """Without marks, or any lone surrogate that an escape has made."""
    return text.encode(errors="ignore").decode()


def _judge(call: renderers.ParsedToolCall, names: Collection[str], *, defused: bool) -> ParsedToolCall:
    """The library calls anything `ok` that Python's JSON parser took and that has some name."""
    status, name, arguments = ToolCallParseStatus(call.status), call.name, call.arguments
    problem = None
    try:
        arguments = _as_json(arguments, defused)
        if status is status.OK and isinstance(arguments, str):
            arguments = _as_json(from_json(arguments or "{}"), defused=False)
    except (ValueError, RecursionError):
        arguments, problem = None, status.INVALID_JSON
    if not isinstance(name, str | None) or (name and name != _clean(name)):
        name, problem = None, status.MALFORMED_STRUCTURE
    elif not (problem or isinstance(arguments, dict)):
        problem = status.MALFORMED_STRUCTURE
    elif not problem and names and name not in names:
        problem = status.UNKNOWN_TOOL
    if status is status.OK and problem:
        status = problem
    call_id = _clean(call.id) if isinstance(call.id, str) else None
    return ParsedToolCall(name=name, arguments=arguments, status=status.value, raw=_clean(call.raw), id=call_id)


def _as_json(value: Any, defused: bool) -> Any:
    """Raises for what a reply cannot hold: NaN, infinity, a lone surrogate, deep nesting."""
    if too_deep(value):
        raise ValueError("too deep")
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return from_json((text.replace(MARK, "") if defused else text).encode())
