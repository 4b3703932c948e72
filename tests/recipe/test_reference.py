"""The docs against the config classes."""

import re
from pathlib import Path

from tokenwire.recipe._commented import as_toml
from tokenwire.recipe._keys import _meanings, all_keys, tag_of

DOCS = Path(__file__).parents[2] / "docs"
KEYS = [key for key in all_keys() if key.table[:1] != ("renderer",)]  # a renderer's options are its library's


def row(key):
    if key.default is None:
        default = "required" if key.field.is_required() else "none"
    else:
        default = "" if key.classes else f"`{as_toml(key.default)}`"
    return f"| `{key.dotted}` | {default} | {key.meaning} |"


def test_table_of_keys_is_what_the_classes_say():
    section = (DOCS / "recipes.md").read_text().partition("\n## Keys\n")[2].partition("\n## ")[0]
    rows = [row(key) for key in KEYS if not {"algo", "env", "loss"} & set(key.table)]
    assert [line for line in section.splitlines() if line.startswith("| `")] == rows


def test_each_type_and_key_of_the_algorithms_environments_and_losses_is_named_in_the_docs():
    pages = ("algorithms", "environments", "rewards", "recipes", "ecosystem")
    text = "".join(path.read_text() for path in DOCS.glob("*.md") if path.stem in pages)
    keys = [key for key in KEYS if key.table[:1] in (("algo",), ("env",), ("loss",))]
    words = {tag_of(key.owner)[1] if key.name == "type" else key.name for key in keys}
    assert {word for word in words if not re.search(rf"[`.]{word}[` ]|{word} [(=]", text)} == set()


def test_every_key_has_a_meaning_and_every_meaning_a_key():
    assert [key.dotted for key in KEYS if not key.meaning] == []
    keys = {(cls.__name__, key.name) for key in KEYS for cls in key.owner.__mro__}
    assert {(cls, name) for cls, names in _meanings().items() for name in names} - keys == set()


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    files = (path for root in ("clients", "services", "trainer") for path in (DOCS.parent / root).rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(path.read_text() for path in files))
    firsts = re.findall(r"(?m)^\|([^|]*)", (DOCS / "troubleshooting.md").read_text())
    quotes = [quote for cell in firsts for quote in re.findall(r'"(.*?)"', cell)]
    assert (len(quotes) > 20, [quote for quote in quotes if quote not in source]) == (True, [])
