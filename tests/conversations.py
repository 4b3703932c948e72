"""Conversations for the render tests."""

from hypothesis import strategies as st

FRAGMENTS = [
    " ",
    "\n",
    "\r\n",
    "\t",
    "12",
    "é",
    "e\u0301",
    "🙂",
    "漢",
    "it's",
    ".",
    '"',
    "\\",
    "{",
    "<",
    "<|",
    "a word " * 12,
]

texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
trimmed = texts.map(str.strip)


def user(content="Hi"):
    return {"role": "user", "content": content}


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name="look_up", arguments=None, call_id="call-0"):
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments or {}}}


def result(content="Found.", call_id="call-0"):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def tool(name="look_up", description="Looks up."):
    properties = {"query": {"type": "string"}, "limit": {"type": "integer"}, "tags": {"type": "array"}}
    schema = {"type": "object", "properties": properties, "required": ["query"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


NAMES = ["look_up", "web.search"]
TOOLS = [tool(name) for name in NAMES]


def arguments(text=texts):
    return st.fixed_dictionaries({"query": text}, optional={"limit": st.integers(), "tags": st.lists(text, max_size=2)})


@st.composite
def replies(draw, text=texts, most_calls=2, reasons=True):
    message = assistant(draw(text))
    if reasons and (reasoning := draw(text)):
        message["reasoning_content"] = reasoning
    if count := draw(st.integers(0, most_calls)):
        ids = [f"call-{draw(st.uuids())}" for _ in range(count)]
        message["tool_calls"] = [call(draw(st.sampled_from(NAMES)), draw(arguments(text)), each) for each in ids]
    return message


def in_any_order(reply, text=texts):
    """Any roles in any order, so every role comes last in some."""
    others = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "tool"]), "content": text})
    return st.lists(reply | others, min_size=1, max_size=6)


@st.composite
def dialogues(draw, reply, text=texts):
    """In the order that every template takes, and cut off anywhere."""
    messages = [{"role": "system", "content": draw(text)}] if draw(st.booleans()) else []
    messages.append(user(draw(text)))
    shortest = len(messages)
    for turn in draw(st.lists(reply, max_size=3)):
        calls = turn.get("tool_calls", [])
        messages += [turn, *([result(draw(text), each["id"]) for each in calls] or [user(draw(text))])]
    return messages[: draw(st.integers(shortest, len(messages)))]
