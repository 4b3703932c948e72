"""Prompts and rewards for `versus_trl.py`. Both sides import this file, so it needs only the standard library."""

from typing import Any

Completions = list[list[dict[str, str]]]

# Each starts with a word of its own, and asks for more than a reply has room for.
DISTINCT = (
    "Explain in detail how a river carves a canyon over millions of years, starting with the rain that falls in the "
    "mountains and ending with the sand that reaches the sea. Cover every stage, and give an example of each.",
    "Write a long story about a lighthouse keeper who finds a locked wooden box on the beach after a winter storm. "
    "Describe the island, the weather and his thoughts at length before he finally decides to open it.",
    "My neighbour has never baked anything and wants to make a loaf of sourdough bread this weekend. Give her a "
    "complete guide, step by step, from feeding the starter to letting the finished loaf cool on a rack.",
    "Compare travelling across a continent by train with making the same journey by plane. Discuss the cost, the "
    "comfort, the time and the effect on the climate, and spend at least a full paragraph on each of them.",
    "Describe a busy fish market in a harbour town just before sunrise, as a visitor would see it for the first time. "
    "Write several paragraphs about the sounds, the smells, the boats and the people who work there.",
    "Our school library is about to lose half of its budget. Draft a long and polite letter to the town council that "
    "explains why the library matters to pupils, parents and teachers, and suggests other ways to save money.",
    "Imagine that you are teaching a class of curious twelve-year-olds about the immune system. Give a full lesson on "
    "what happens in the body from the moment a virus enters the nose until the child feels well again.",
    "List ten things that a family should think about before adopting a dog from a shelter. For each of them, explain "
    "why it matters, what tends to go wrong when people ignore it, and how they can prepare in advance.",
    "Tell the history of the printing press, from the workshops of the fifteenth century to the daily newspaper. Go "
    "into detail about how it changed religion, science, trade and the lives of ordinary people in Europe.",
    "Plan a week of walking in the hills for two friends who are fit but have never camped before. Set out every day "
    "in turn, with the distance, the meals, the equipment they need and what to do in bad weather.",
    "Why do some cities have terrible traffic while others of the same size do not? Answer with a thorough essay that "
    "considers public transport, housing, the price of parking and the way that the streets were first laid out.",
    "A small bakery has loyal customers but loses money every month, and its owner cannot see why. Act as her adviser "
    "and write a detailed report on the likely causes, how to check each one, and what to change first.",
    "Give a beginner a thorough introduction to growing vegetables on a narrow balcony that gets five hours of sun. "
    "Include the choice of pots, soil and plants, how often to water them, and how to deal with common pests.",
    "Suppose that people have lived on the Moon for fifty years. Write a long diary entry by an engineer who was born "
    "there, covering her whole day from breakfast to bedtime, and her feelings about never having seen the ocean.",
    "Discuss at length the arguments for and against a working week of four days. Take the view of an employee, then "
    "of the owner of a small business, then of a hospital manager, and finish with your own conclusion.",
    "How does a message typed on a phone reach a friend on the other side of the world in under a second? Follow it "
    "through every step of the journey, and explain each piece of equipment in plain and patient language.",
)


def letters(completions: Completions, **_: Any) -> list[float]:
    """The share of letters in a reply. It is continuous, so that no group is flat."""
    replies = [messages[-1]["content"] for messages in completions]
    return [sum(map(str.isalpha, reply)) / max(len(reply), 1) for reply in replies]


def exact(completions: Completions, answer: list[str], **_: Any) -> list[float]:
    """The reward of the `reverse` environment."""
    return [float(said[-1]["content"].strip() == right) for said, right in zip(completions, answer, strict=True)]
