"""A model's tokenizer.json, in the shape that the `renderers` library asks for."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from tokenwire.core import InputError
from tokenwire.models._files import read_json, tokenizer_fingerprint

# A lone surrogate, which no request can hold. Put inside a control token's text, it keeps that text ordinary.
_MARK = "\ud800"


class Tokenizer:
    """Implements `renderers.Tokenizer`. It never adds a BOS or EOS: that is the renderer's job."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name_or_path = name
        self.fingerprint = tokenizer_fingerprint(folder)
        try:
            self._full = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
        self._full.no_truncation()
        self._full.no_padding()
        # The same pipeline and vocabulary, shared and not copied, without the added tokens.
        self._ordinary = tokenizers.Tokenizer(self._full.model)
        self._ordinary.normalizer = self._full.normalizer
        self._ordinary.pre_tokenizer = self._full.pre_tokenizer
        added = sorted((token.content for token in self._full.get_added_tokens_decoder().values()), key=len)
        # Some vocabularies add runs of whitespace. Those are text, not control.
        controls = [re.escape(text) for text in reversed(added) if len(text.strip()) > 1]
        self._control = re.compile("(" + ("|".join(controls) or "(?!)") + ")")

        settings = read_json(folder, "special_tokens_map.json") | read_json(folder, "tokenizer_config.json")
        self.special_tokens = _special_tokens(settings)
        self.chat_template = _chat_template(folder, settings)
        self.unk_token_id = self._special_id("unk_token")
        self.eos_token_id = self._special_id("eos_token")
        self.pad_token_id = self._special_id("pad_token")
        config = read_json(folder, "config.json")
        rows = config.get("text_config", config).get("vocab_size", 0)
        self.id_limit: int = max(self._full.get_vocab_size(), rows)

    def keep_as_text(self, text: str) -> str:
        """Mark `text` so that `encode` finds no control token in it, wherever a renderer then puts it."""
        while self._control.search(text):  # again, for tokens that overlap
            text = self._control.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)
        return text

    def encode(self, text: str, *_: Any, **__: Any) -> list[int]:
        if _MARK not in text:
            return _encode(self._full, text)
        return [
            token
            for piece in self._control.split(text)
            for token in _encode(self._ordinary if _MARK in piece else self._full, piece.replace(_MARK, ""))
        ]

    def decode(self, token_ids: Sequence[int], *_: Any, **__: Any) -> str:
        """Keeps control tokens. An id without text, which the library would drop, becomes U+FFFD."""
        return "".join(
            self._full.decode(list(run), skip_special_tokens=False) if known else "\ufffd" * len(list(run))
            for known, run in groupby(token_ids, self.has_text)
        )

    def has_text(self, token_id: int) -> bool:
        return self._full.id_to_token(token_id) is not None

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if isinstance(tokens, str):
            return self._full.token_to_id(tokens)
        return [self._full.token_to_id(token) for token in tokens]

    def _special_id(self, role: str) -> int | None:
        return self._full.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # The batch call skips the offsets and releases the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template
