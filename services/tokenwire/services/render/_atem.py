"""ATEM, the markup in which Muse Glimmer is told of tools and calls them. The wording is its chat template's."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import from_json
from renderers import ParsedToolCall, ToolCallParseStatus

from tokenwire.core import Tool
from tokenwire.core._messages import function_of

_INVOKE, _PARAMETER = '<atem:invoke name="', '<atem:parameter name="'
_INVOKE_END, _PARAMETER_END = "</atem:invoke>", "</atem:parameter>"
# Values are not escaped, so a closing tag ends one only where the markup goes on as it should.
_NEXT_PARAMETER = re.compile(rf"{_PARAMETER_END}\s*+{_PARAMETER}")
_NEXT_INVOKE = re.compile(rf"(?<={_INVOKE_END})(?:\s*+</?atem:function_calls>)*+\s*+(?={_INVOKE})")


def namespaces(tools: list[Tool]) -> list[str]:
    return list(dict.fromkeys(function_of(tool)["name"].partition(".")[0] for tool in tools))


def describe_tools(tools: list[Tool], descriptions: Mapping[str, str]) -> str:
    form = _markup("$FUNCTION_NAME", [_parameter("$PARAMETER_NAME", "$PARAMETER_VALUE"), "..."])
    example = "example_tool_name.example_function_name"
    values = {
        "example_parameter_1": "value_1",
        "example_parameter_2": 'This is the value for the second parameter\nthat can span\n"multiple" lines\n',
    }
    fields: dict[str, Any] = {"name": "", "description": "", "parameters": {}}
    lines = [
        "In this environment you have access to a set of tools you can use to answer the user's question.\n",
        'You can invoke a function by writing a "<atem:function_calls>" block like the following:',
        f"{form}\n",
        "String and scalar parameters should be specified as is, while lists and objects should use JSON format. "
        "Note that spaces for string values are not stripped. "
        "The output is not expected to be valid XML and is parsed with regular expressions.",
        "Here are the functions available in JSONSchema format:",
        "// Tool metadata",
        *(_json({"name": name, "description": descriptions.get(name, "")}) for name in namespaces(tools)),
        "// Function schemas",
        *(_json({key: function_of(tool).get(key, empty) for key, empty in fields.items()}) for tool in tools),
        "\nHere's an example of how to call a function in the tool set:",
        "(If the tool namespace is not specified, invoke the function directly as `example_function_name` "
        f"rather than `{example}`)\n",
        f"to={example}\n",
        write_call({"name": example, "arguments": values}),
    ]
    return "\n".join(lines)


def write_call(function: Mapping[str, Any]) -> str:
    arguments = function["arguments"]
    values = json.loads(arguments) if isinstance(arguments, str) else arguments
    return _markup(function["name"], [_parameter(key, value) for key, value in values.items()])


def schemas_of(tools: list[Tool] | None) -> dict[str, Any]:
    """Each tool's parameters, by its name and theirs."""
    functions = map(function_of, tools or [])
    found = {function["name"]: (function.get("parameters") or {}).get("properties") for function in functions}
    return {name: properties for name, properties in found.items() if isinstance(properties, dict)}


def read_calls(body: str, recipient: str, schemas: Mapping[str, Any]) -> Iterator[ParsedToolCall]:
    """At least one call, since a block addressed to a tool is an attempt whatever it holds."""
    for raw in _NEXT_INVOKE.split(body):
        name, named, rest = raw.partition(_INVOKE)[2].partition('">')
        inside, closed, _ = rest.rpartition(_INVOKE_END)
        if not closed:
            begun = _INVOKE in raw or f"<atem:function_calls>\n{_INVOKE}".startswith(raw)
            status = ToolCallParseStatus.UNCLOSED_BLOCK if begun else ToolCallParseStatus.MALFORMED_STRUCTURE
            yield ParsedToolCall(raw, (name if named else recipient) or None, status=status)
        else:
            arguments, status = _read_arguments(inside.strip(), schemas.get(name, {}))
            yield ParsedToolCall(raw, name or None, arguments, status=status if name else status.MISSING_NAME)


def _read_arguments(text: str, schemas: Mapping[str, Any]) -> tuple[dict[str, Any] | None, ToolCallParseStatus]:
    arguments: dict[str, Any] = {}
    status = ToolCallParseStatus.OK
    if text and not (text.startswith(_PARAMETER) and text.endswith(_PARAMETER_END)):
        return None, status.MALFORMED_STRUCTURE
    for parameter in _NEXT_PARAMETER.split(text[len(_PARAMETER) : -len(_PARAMETER_END)]) if text else []:
        key, named, value = parameter.partition('">')
        if not named:
            return None, status.MALFORMED_STRUCTURE
        types = _types(schemas.get(key))
        arguments[key] = value
        try:
            typed = from_json(value, allow_inf_nan=False)
        except ValueError:
            if types and "string" not in types:
                status = ToolCallParseStatus.INVALID_JSON
        else:
            if not isinstance(typed, str) and ("string" not in types or types & _json_types(typed)):
                arguments[key] = typed
    return arguments, status


def _types(schema: object) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {str(name) for name in (declared if isinstance(declared, list) else [declared])}
    for options in (schema.get("anyOf"), schema.get("oneOf")):
        types = types.union(*map(_types, options if isinstance(options, list) else []))
    return types


def _json_types(value: object) -> set[str]:
    names = {bool: "boolean", int: "integer number", float: "number", list: "array", dict: "object"}
    return set(names.get(type(value), "null").split())


def _markup(name: str, lines: list[str]) -> str:
    return "\n".join(["<atem:function_calls>", f'{_INVOKE}{name}">', *lines, _INVOKE_END, "</atem:function_calls>"])


def _parameter(key: str, value: object) -> str:
    return f'{_PARAMETER}{key}">{value if isinstance(value, str) else _json(value)}{_PARAMETER_END}'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
