"""The typed renderer config: the `renderers` library's own classes, held whole, and ours beside them."""

import json
from types import NoneType
from typing import Annotated, Any, Literal, get_args

import renderers
from pydantic import PlainSerializer, PlainValidator, ValidationError, WithJsonSchema, field_validator
from renderers import BaseRendererConfig

from tokenwire.core._errors import InputError
from tokenwire.core._validation import StrictModel, check_keys, choose, refuse, validate


class ChatMLRendererConfig(BaseRendererConfig):
    """Plain ChatML, as SmolLM2 has it: no tools and no reasoning. A default system message comes from the template."""

    name: Literal["chatml"] = "chatml"
    thinking_retention: None = None

    @field_validator("thinking_retention", mode="before")
    @classmethod
    def _has_no_thinking(cls, value: object) -> None:
        if value is not None:
            raise ValueError("chatml has no thinking to retain; leave it out")


_REFUSED = {
    "auto": "it goes by exact hub names and falls back to an inexact renderer. "
    "Name the family, or leave the renderer out to have it inferred from the chat template.",
    "default": "it needs transformers and cannot parse or extend a turn exactly. Name the family, such as qwen3.",
    "custom": "it runs the Python file that it names. Name a built-in family, such as qwen3.",
}
_CLASSES = (ChatMLRendererConfig, *get_args(get_args(renderers.RendererConfig)[0]))

RENDERER_FAMILIES: dict[str, type[BaseRendererConfig]] = {
    name: cls for cls in _CLASSES if (name := cls.model_fields["name"].default) not in _REFUSED
}


def _validate(data: Any) -> BaseRendererConfig:
    name = data.get("name") if isinstance(data, dict) else getattr(data, "name", None)
    if isinstance(name, str) and name in _REFUSED:
        raise refuse({"name": f"cannot be {name!r}: {_REFUSED[name]}"})
    if isinstance(data, BaseRendererConfig):
        return data
    family = choose(data, "name", RENDERER_FAMILIES)
    fields = family.model_fields
    options = [key for key, field in fields.items() if key != "name" and field.annotation is not NoneType]
    check_keys((key for key in data if key not in fields), options, f"is not an option of {name}.", "Its options")
    # Strict, or the library takes "no" for false. A copy, because its validators write to their input.
    return family.model_validate(dict(data), strict=True)


def family_name(config: BaseRendererConfig) -> str:
    return str(type(config).model_fields["name"].default)


def dump_renderer(config: BaseRendererConfig) -> dict[str, Any]:
    """JSON that reads back as an equal config, defaults included wherever the family allows that."""
    whole = {"name": None, **config.model_dump(mode="json")}
    try:
        type(config).model_validate(dict(whole))
    except ValidationError:
        # Some families refuse `thinking_retention` beside an option that is spelled out, even at its default.
        return {key: value for key, value in whole.items() if key == "name" or key in config.model_fields_set}
    return whole


RendererConfig = Annotated[
    BaseRendererConfig,
    PlainValidator(_validate),
    PlainSerializer(dump_renderer),
    WithJsonSchema({"type": "object", "properties": {"name": {"enum": list(RENDERER_FAMILIES)}}, "required": ["name"]}),
]


class _Holder(StrictModel):
    renderer: RendererConfig


def parse_renderer(value: str | dict[str, Any] | BaseRendererConfig) -> BaseRendererConfig:
    """A checked config from a family's name, JSON text, a table or a config."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith("{") else {"name": value}
        except ValueError as error:
            raise InputError(f"renderer is not valid JSON: {error}", param="renderer") from None
    return validate(_Holder, {"renderer": value}).renderer
