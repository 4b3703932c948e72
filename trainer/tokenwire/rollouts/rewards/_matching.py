"""The rewards that compare text: `exact` and `contains`."""

import json
import math
import re
import unicodedata
from decimal import Decimal

# These write no spaces between words. Korean does, but joins its particles to the word before.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR")
_NUMBER = re.compile(
    r"""(?: (?<![A-Za-z\d)]) [-\N{MINUS SIGN}] )?  # a sign, but not the dash of 3-4
        (?: (?<![\w.]) \. )?
        \d+ (?: [./]\d+ | ,\d{3}(?!\d) )*""",
    re.VERBOSE,
)


def acceptable(answer: object) -> list[str]:
    """The texts that count as right. There are none where the row has no answer."""
    match answer:
        case None:
            return []
        case str():
            return [answer.strip()] if answer.strip() else []
        case list() | tuple():
            return [text for item in answer for text in acceptable(item)]
        case float() if math.isnan(answer):  # how pandas writes a missing number
            return []
        case float() if answer.is_integer():
            return [json.dumps(answer), str(int(answer))]
        case int() | float():
            return [json.dumps(answer)]
        case Decimal():
            return [str(answer), f"{answer.normalize():f}"]
    raise ValueError(f"an answer should be text, a number, a bool or a list of those, not {answer!r:.60}")


def exact(reply: str, answer: str) -> bool:
    return reply.strip() == answer


def contains(reply: str, answer: str) -> bool:
    inside_numbers = {cut for number in _NUMBER.finditer(reply) for cut in range(number.start() + 1, number.end())}

    def is_boundary(cut: int) -> bool:
        return cut in (0, len(reply)) or not (cut in inside_numbers or _are_joined(reply[cut - 1], reply[cut]))

    starts = (found.start() for found in re.finditer(f"(?={re.escape(answer)})", reply))
    return any(is_boundary(start) and is_boundary(start + len(answer)) for start in starts)


def _are_joined(left: str, right: str) -> bool:
    return (left + right).isnumeric() or (_is_in_spaced_word(left) and _is_in_spaced_word(right))


def _is_in_spaced_word(character: str) -> bool:
    # \w would leave out the marks that Indic scripts write vowels with.
    is_in_word = character.isalnum() or unicodedata.category(character).startswith("M")
    return is_in_word and not unicodedata.name(character, "").startswith(_UNSPACED)
