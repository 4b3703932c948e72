import sys
from decimal import Decimal

import psutil
import pytest

from tokenwire.core import MissingExtraError

EXACT = [
    (" Paris\n", ["Paris", "\nParis "], ["paris", "Paris.", ""]),
    ("007", ["007"], ["7"]),
    (7, ["7"], ["007", "7.0"]),
    (0, ["0"], [""]),
    (4.0, ["4", "4.0"], ["4.00"]),
    (Decimal("100.00"), ["100", "100.00"], ["1"]),
    (False, ["false"], ["False", "0"]),
    (["a", 2, None, ""], ["a", "2"], ["", "null"]),
]
CONTAINS = [
    (4, ["It is 4.", "42 or 4", "(4)", "3-4", "3,4,5", "答案是4。", "So...4"], ["42", "4.5", "0.4", ".4", "4th"]),
    (4, ["$4", "x=4"], ["-4", "4,000", "1/4", "答案是-4", "4万"]),
    (-4, ["x = -4"], ["-42", "4"]),
    ("cat", ["a cat's", "_cat_", "这是cat吗"], ["cats", "bobcat", "caté", "Cat"]),
    ("C++", ["C++17"], ["ObjC++", "C"]),
    ("a a", ["ba a a"], ["ba a"]),
    ("北京", ["首都是北京市"], ["南京"]),
    ("四", ["答案是四个"], ["十四"]),
    ("แมว", ["นี่คือแมวดำ"], []),
    ("서울", ["서울입니다"], []),
    ("कम", ["यह कम है"], ["कमी"]),
]
MATH = [
    ("1,000", ["The answer is 1000.", r"\boxed{1,000}"], ["1", "0"]),
    (r"\frac{1}{2}", ["0.5", r"So $\frac{2}{4}$", "1/2"], ["2", ""]),
    ("0.5", [r"\boxed{\frac12}", r"\frac{1}{2}"], ["5"]),
    ("x^2+1", ["$1 + x^2$", "x^2+1", "1 + x^2."], ["1", "$x^2$"]),
    ("6 * 7 = <<6*7=42>>42, for $3 or $4\n#### 42", ["I get 42", "#### 42", "x = 42"], ["6", "no idea"]),
    (r"Since $a=2$, it is $\boxed{3}$.", ["3"], ["2"]),
    (r"$\sqrt{8}$", [r"\boxed{2\sqrt2}"], ["8"]),
    ("(1,2)", ["(1, 2)", r"\boxed{(1,2)}"], ["(2,1)", "2"]),
    (r"\frac{3}{2}", [r"\(\frac{3}{2}\)", r"\[ 1.5 \]", "(3/2)"], ["3"]),
    ("$18", ["She makes $18."], ["19"]),
    (2e-05, ["0.00002"], ["2"]),
    ([2, 3.0], ["2", "3"], ["4"]),
]


@pytest.mark.parametrize(("name", "cases"), [("exact", EXACT), ("contains", CONTAINS), ("math", MATH)])
async def test_built_in_takes_right_replies_and_no_others(started, group, name, cases):
    rewards = await started(name)
    for answer, right, wrong in cases:
        scores = await rewards.score(group(*right, *wrong, answer=answer))
        got = {reply: score.reward for reply, score in zip(right + wrong, scores, strict=True)}
        assert got == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0), answer


@pytest.mark.parametrize("answer", [None, "", " ", [], [None], float("nan")])
async def test_missing_answer_is_not_applicable(started, group, answer):
    [score] = await (await started("exact", "contains")).score(group("", answer=answer))
    assert score.reward is None
    assert score.error.startswith("No reward applies: exact, contains")


@pytest.mark.parametrize(("name", "answer"), [("math", r"\frac{1}{"), ("exact", {"text": "1"})])
async def test_unusable_answer_is_an_error_and_not_zero(started, group, name, answer):
    [score] = await (await started(name)).score(group("1", answer=answer))
    assert score.reward is None
    assert name in score.error.splitlines()[0]
    assert repr(answer) in score.error.splitlines()[0]


async def test_math_without_its_library_names_the_extra(started, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(MissingExtraError, match=r"tokenwire\[math\]"):
        await started("math")


async def test_text_rewards_start_no_process_and_take_any_column(started, group):
    before = set(psutil.Process().children())
    rewards = await started("exact", ("contains", 0.5), columns=["prompts"])
    [score] = await rewards.score(group("a b", answer="a"))
    assert (score.reward, score.metrics) == (0.5, {"reward/exact": 0, "reward/contains": 1})
    assert set(psutil.Process().children()) <= before
