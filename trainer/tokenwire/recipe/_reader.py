"""Reads a recipe from a file or a built-in's name, and applies `--set`."""

import codecs
import datetime
import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenwire.core import InputError, RendererConfig
from tokenwire.core._render_api import ConfigRequest
from tokenwire.core._renderer import read_renderer
from tokenwire.core._validation import suggest, validate
from tokenwire.recipe._anchor import anchor
from tokenwire.recipe._recipe import Recipe

BUILTINS = {path.stem: path for path in sorted((Path(__file__).parent / "builtin").glob("*.toml"))}


def load_recipe(source: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """`source` is a built-in's name, a TOML file or a run's recipe.json. An override is `KEY=VALUE`."""
    builtin = BUILTINS.get(str(source))
    data = _parse(builtin or Path(source))
    if builtin is None:
        anchor(data, Path(source).parent)
    overrides = list(overrides)
    changed = [_apply(data, override) for override in overrides]
    anchor(data, Path(), changed)
    return validate(Recipe, data, f"{source} with --set" if overrides else str(source))


def load_renderer(name_or_json: str | None, overrides: Iterable[str]) -> RendererConfig | None:
    """A recipe's [renderer] alone, from `--renderer` and `--set`."""
    data = {"renderer": None if name_or_json is None else read_renderer(name_or_json)}
    for override in overrides:
        _apply(data, override)
    anchor(data, Path())
    return validate(ConfigRequest, data).renderer


def _parse(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        raise InputError(
            f"{path} is neither a file nor a built-in recipe.{suggest(str(path), BUILTINS)} "
            f"Built in: {', '.join(BUILTINS)}."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    form = "JSON" if path.suffix.lower() == ".json" else "TOML"
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        data = json.loads(text) if form == "JSON" else tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid {form}: {error}.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} should hold a table of keys and values.")
    return data


def _apply(data: dict[str, Any], override: str) -> str:
    """Returns the key that was set."""
    key, equals, text = (part.strip() for part in override.partition("="))
    parts = key.split(".")
    if not equals or not all(parts):
        raise InputError(f"--set {override}: write KEY=VALUE, such as optim.lr=1e-5.")
    table: Any = data
    for depth, part in enumerate(parts):
        above = ".".join(parts[:depth])
        slot: str | int = part
        if isinstance(table, list):
            if not part.isdecimal() or int(part) >= len(table):
                raise InputError(f"--set {key}: {above} is a list of {len(table)}. Pick an item, as in {above}.0.")
            slot = int(part)
        elif not isinstance(table, dict):
            raise InputError(f"--set {key}: {above} is a value, and has no keys.")
        elif table.get(part) is None:
            table[part] = {}
        if depth == len(parts) - 1:
            table[slot] = _value(text)
        table = table[slot]
    return key


def _value(text: str) -> Any:
    """TOML where it parses, and otherwise text, so that names and URLs need no quotes."""
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except ValueError:
        return text
    return text if isinstance(value, datetime.date | datetime.time) else value
