"""A reply's text as it was sampled, of which the library's parsers give only trimmed parts."""

import re

from renderers import ParsedResponse

from tokenwire.services.render._families import Family

_REASONING_END = re.compile(r"</think(?::\w+)?>\n*+|<channel\|>|<\|(?:end|eom|end_message)\|>")
_REASONING_START = re.compile(r"\s*+(?:<think(?::\w+)?>|<\|channel>thought)?\s*+")
_PADS_CONTENT = ("laguna-xs.2", "laguna-m.1")  # with newlines, which their parser alone takes off
_HAS_HEADERS = ("gpt-oss", "inkling", "muse-glimmer")  # even a plain answer comes under one


def after_reasoning(sampled: str, reasoning: str | None) -> str:
    """What follows the reasoning block and the newlines that set it off."""
    end = _REASONING_END.search(sampled)
    if end and (reasoning or _REASONING_START.fullmatch(sampled, 0, end.start())):
        return sampled[end.end() :]
    if reasoning:  # a call has ended it, or nothing has
        opening = _REASONING_START.match(sampled)
        return sampled[opening.end() if opening else 0 :].partition(reasoning.strip() or reasoning)[2].lstrip("\n")
    return sampled


def untrimmed_content(family: Family, sampled: str, parsed: ParsedResponse) -> str:
    """The content with its own outer whitespace. What sets it off from reasoning and calls is the format's."""
    if family.name in _PADS_CONTENT or parsed.reasoning_complete is False:
        return parsed.content
    body = after_reasoning(sampled, parsed.reasoning_content)
    if family.name == "gpt-oss":
        body = body.rpartition("<|message|>")[2]
    if not parsed.tool_calls:
        return body if body.strip() == parsed.content else parsed.content
    if parsed.content and body.lstrip().startswith(parsed.content):
        return body.removesuffix(body.lstrip()).lstrip("\n") + parsed.content
    return parsed.content


def whole_text(family: Family, sampled: str, parsed: ParsedResponse) -> str:
    """All that was sampled, with reasoning and calls. A plain answer is given without its header."""
    is_plain = not (parsed.reasoning_content or parsed.tool_calls)
    return parsed.content if is_plain and family.name in _HAS_HEADERS else sampled
