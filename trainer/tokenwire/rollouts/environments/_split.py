"""Which tasks are held out."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import TypeVar

from tokenwire.core import InputError
from tokenwire.rollouts._trace import Task

_Task = TypeVar("_Task", bound=Task)
_HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 256


def digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).digest()


def prompt_digest(task: Task) -> bytes:
    return digest([message for message in task.prompt if message["role"] != "system"])


def hold_out(
    tasks: Sequence[_Task], size: int | None, name: str, remedy: str, key: Callable[[_Task], bytes] = prompt_digest
) -> tuple[list[_Task], list[_Task]]:
    """By the hash of the prompt, so that neither the seed nor the order of rows matters, and repeats stay together."""
    prints = list(map(key, tasks))
    distinct = dict(zip(reversed(prints), reversed(tasks), strict=True))
    if size is None:
        size = min(max(round(_HELD_OUT_SHARE * len(distinct)), 1), MOST_HELD_OUT)
    if size >= len(distinct):
        raise InputError(
            f"{name} has {len(distinct)} distinct prompts, and holding out {size} leaves none to train on. "
            f"Set {remedy}, or a lower eval_size.",
            param="eval_size",
        )
    chosen = {each: distinct[each] for each in sorted(distinct)[:size]}
    return [task for task, each in zip(tasks, prints, strict=True) if each not in chosen], list(chosen.values())
