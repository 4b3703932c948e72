"""The `math` reward. Only the worker imports this: math-verify is optional, and needs a main thread for its alarms."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it logs the whole of each reply that it gives up on


def equivalent(replies: list[str], answers: list[list[str]]) -> list[bool]:
    return [
        verify([gold for text in texts for gold in _parse_answer(text)], _parse_reply(reply))
        for reply, texts in zip(replies, answers, strict=True)
    ]


@lru_cache(maxsize=1024)
def _parse_answer(answer: str) -> list[Any]:
    text = answer.rpartition("####")[2].strip()  # GSM8K's working comes before the mark
    if re.fullmatch(r"-?[\d.]+e[-+]?\d{1,3}", text):  # LaTeX would read Euler's number
        text = f"{Decimal(text):f}"
    if not re.search(r"\\boxed|\$.+\$|\\\(|\\\[", text, re.DOTALL):
        text = _as_latex(text.removeprefix("$"))
    # LaTeX alone: the other extractor would settle for any number in an answer that it does not understand.
    parsed: list[Any] = parse(text, [LatexExtractionConfig()])
    if all(isinstance(form, str) for form in parsed):
        raise ValueError(f"the answer {answer!r:.60} cannot be parsed as mathematics")
    return parsed


def _parse_reply(reply: str) -> list[Any]:
    # Without delimiters, math-verify would find only a number in a reply like x^2+1 or (1, 2).
    is_bare_formula = re.fullmatch(r"(\\[a-zA-Z]++|[a-zA-Z](?![a-zA-Z])|[-+*/^_=(){}\[\].,\d ])+", reply.strip())
    parsed: list[Any] = parse(_as_latex(reply) if is_bare_formula and re.search(r"[a-zA-Z(\[]", reply) else reply)
    return parsed


def _as_latex(text: str) -> str:
    return f"$${' '.join(text.split()).removesuffix('.')}$$"
