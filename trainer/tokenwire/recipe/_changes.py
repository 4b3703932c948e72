"""Which changes to a recipe a resumed run can honour."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenwire.core import InputError
from tokenwire.recipe._recipe import Recipe

# Where and how fast things run. A dataset may move, since its prompts are compared with the checkpoint's.
_FREE = re.compile(
    r"(render|policy|trainer|checkpoint|eval|monitor)\..*|max_off_policy_steps|batch\.micro_batch_tokens"
    r"|env\.\d+\.(timeout|reward_timeout|concurrency|path)|.*\.teacher\.(?!name$).*"
    r"|renderer\.allow_template_mismatch"
)


def check_resumable(stored: Recipe, given: Recipe) -> None:
    before, after = (each.model_dump(mode="json") for each in (stored, given))
    if stored.renderer is None or given.renderer is None:  # compared again once the render service has chosen
        del before["renderer"], after["renderer"]
    if given.optim.schedule == "constant":
        del before["steps"], after["steps"]
    if changes := [change for change in _differences(before, after, ()) if not _FREE.fullmatch(change[0])]:
        lines = "".join(
            f"\n  {key} was {json.dumps(old):.80}, and is now {json.dumps(new):.80}" for key, old, new in changes
        )
        decay = ' steps can change only with optim.schedule = "constant".' if changes[0][0] == "steps" else ""
        raise InputError(
            f"--resume cannot honour these changes to the recipe:{lines}\nUndo them, or start a new run.{decay}",
            param=changes[0][0],
        )


def _differences(old: Any, new: Any, place: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in ["type"] if old.get("type") != new.get("type") else old | new:
            yield from _differences(old.get(key), new.get(key), (*place, str(key)))
    elif old != new:
        yield ".".join(place), old, new
