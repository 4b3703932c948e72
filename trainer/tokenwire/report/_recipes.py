"""Recipes as the rows of a table, with a column for each run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """`values` are JSON, and None in a run whose recipe has no such key."""

    key: str
    values: list[str | None]

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1


def settings(recipes: Sequence[Mapping[str, Any]]) -> list[Setting]:
    tables = [dict(_flatten(recipe, ())) for recipe in recipes]
    keys = list(dict.fromkeys(key for table in tables for key in table))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    keys.sort(key=lambda key: sections.index(key.partition(".")[0]))
    return [Setting(key, [table.get(key) for table in tables]) for key in keys]


def _flatten(value: Any, place: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """With keys as `--set` takes them. A null is a key that was not set."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flatten(inner, (*place, str(key)))
    elif value is not None:
        yield ".".join(place), json.dumps(value, ensure_ascii=False)
