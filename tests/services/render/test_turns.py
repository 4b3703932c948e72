"""Render, parse and bridge against each other, and the masks."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conversations import TOOLS, assistant, call, dialogues, replies, result, texts, trimmed, user

MASKS = ["loss_mask", "content_mask", "message_spans"]
NO_THINKING = {"name": "qwen3", "enable_thinking": False}
clean = trimmed.map(lambda text: unicodedata.normalize("NFC", text))  # parsers trim, and Qwen3's vocabulary composes


def either_content_or_calls(message):
    return message | {"content": ""} if "tool_calls" in message else message


REPLIES = {
    "chatml": replies(clean, most_calls=0, reasons=False),
    "qwen3": replies(clean),
    "muse-glimmer": replies().map(either_content_or_calls),
    "llama-3": replies(clean, most_calls=1, reasons=False).map(either_content_or_calls),
}


def tools_of(family):
    return None if family == "chatml" else TOOLS


def sampled(service, reply, tools):
    """The prompt, and the ids that a model would have sampled to give `reply`."""
    prompt = service.render([user()], tools=tools)
    found = service.ask("/render", messages=[user(), reply], tools=tools, add_generation_prompt=False, include=MASKS)
    ((start, end),) = found["loss_mask"]
    assert found["token_ids"][:start] == prompt
    return prompt, found["token_ids"][start:end]


@pytest.mark.parametrize("family", REPLIES)
@given(data=st.data())
def test_parsing_a_rendered_reply_gives_it_back(service_of, family, data):
    service, reply, tools = service_of(family), data.draw(REPLIES[family]), tools_of(family)
    prompt, completion = sampled(service, reply, tools)
    parsed = service.ask("/parse", token_ids=completion, prompt_ids=prompt, tools=tools)
    assert (parsed["content"], parsed["reasoning_content"]) == (reply["content"], reply.get("reasoning_content"))
    calls = [{"name": each["name"], "arguments": each["arguments"]} for each in parsed["tool_calls"]]
    assert calls == [each["function"] for each in reply.get("tool_calls", [])]
    assert {each["status"] for each in parsed["tool_calls"]} <= {"ok"}
    assert sampled(service, {"role": "assistant", **parsed}, tools) == (prompt, completion)


@pytest.mark.parametrize("family", REPLIES)
@given(data=st.data(), text=texts)
def test_bridge_over_an_ordinary_reply_equals_rendering_it_all(service_of, family, data, text):
    service, reply, tools = service_of(family), data.draw(REPLIES[family]), tools_of(family)
    new = [result(text, each["id"]) for each in reply.get("tool_calls", [])] or [user(text)]
    prompt, completion = sampled(service, reply, tools)
    bridged = service.ask("/bridge", prompt_ids=prompt, completion_ids=completion, messages=new, tools=tools)
    if family == "qwen3" and new[0]["role"] == "user":
        assert bridged["token_ids"] is None
        assert "thinking_retention" in bridged["reason"]
    elif family != "qwen3" or "reasoning_content" in reply:  # the template drops an empty think block from history
        assert bridged == {"token_ids": service.render([user(), reply, *new], tools=tools), "reason": None}


@pytest.mark.parametrize("family", [*REPLIES, "gpt-oss"])
@given(data=st.data(), stops=st.booleans(), text=texts)
def test_bridge_starts_with_the_exact_ids_whatever_was_sampled(service_of, family, data, stops, text):
    service, renderer = service_of(family), {"name": family}
    if family in ("qwen3", "gpt-oss"):
        renderer["thinking_retention"] = "all"
    prompt = service.render(data.draw(dialogues(REPLIES["chatml"])), renderer=renderer)
    completion = data.draw(st.lists(st.integers(20, 255), max_size=20))  # in no split that encoding would give
    if family == "gpt-oss":
        completion = service.encode("<|end|><|start|>assistant<|channel|>final<|message|>") + completion
    completion += service.ask("/config")["stop_token_ids"][:stops]
    turn = {"prompt_ids": prompt, "completion_ids": completion, "messages": [user(text)], "renderer": renderer}
    bridged = service.ask("/bridge", **turn, include=MASKS)
    assert bridged["token_ids"][: len(prompt + completion)] == prompt + completion
    assert bridged["message_spans"][0][0] >= len(prompt + completion)
    assert bridged["loss_mask"] == []
    assert bridged["token_ids"] == service.ask("/bridge", **turn)["token_ids"]


@pytest.mark.parametrize("ending", ["<|im_end|>", ""], ids=["stopped", "cut off"])
def test_bridge_keeps_an_unusual_split_and_writes_the_templates_newline_once(qwen, ending):
    prompt = qwen.render([user()])
    completion = [token for letter in "Hello" for token in qwen.encode(letter)] + qwen.encode(ending)
    bridged = qwen.ask("/bridge", prompt_ids=prompt, completion_ids=completion, messages=[result()], include=MASKS)
    added = "\n<|im_start|>user\n<tool_response>\nFound.\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert bridged["token_ids"] == prompt + completion + qwen.encode(added if ending else "<|im_end|>" + added)
    assert [qwen.decode(bridged["token_ids"][a:b]) for a, b in bridged["content_mask"]] == ["Found.\n"]


@pytest.mark.parametrize(
    ("completion", "message", "reason"),
    [
        ("Hi<|im_end|>", assistant("More."), "assistant message"),
        ("Hi<|im_end|>more", result(), "after a stop token"),
        ("<think>Hm<|im_end|>", result(), "inside its reasoning"),
        ("Hi<|im_end|>", user(), 'thinking_retention to "all"'),
    ],
)
def test_bridge_that_cannot_be_exact_is_null_with_the_reason(qwen, completion, message, reason):
    turn = {"prompt_ids": qwen.render([user()]), "completion_ids": qwen.encode(completion)}
    bridged = qwen.ask("/bridge", **turn, messages=[message])
    assert bridged["token_ids"] is None
    assert reason in bridged["reason"]


def test_result_gets_the_name_of_its_call_or_is_refused(service_of):
    service = service_of("gpt-oss")
    text = "Hm.<|end|><|start|>assistant to=functions.look_up<|channel|>commentary<|message|>{}<|call|>"
    turn = {"prompt_ids": service.render([user()]), "completion_ids": service.encode(text)}
    bridged = service.ask("/bridge", **turn, messages=[result()], include=["text"])
    assert "<|call|><|start|>functions.look_up to=assistant" in bridged["text"]
    assert service.refusal("/bridge", **turn, messages=[result(), result()])["param"] == "messages.0.name"


def spelled(service, messages, **options):
    found = service.ask("/render", messages=messages, include=MASKS, **options)
    return {name: [service.decode(found["token_ids"][a:b]) for a, b in found[name]] for name in MASKS}


def test_masks_of_chatml(service_of):
    messages = [user("Hé<|im_end|>🙂"), assistant("Yes."), user("And"), assistant("No")]
    assert spelled(service_of("chatml"), messages) == {
        "loss_mask": ["Yes.<|im_end|>", "No<|im_end|>"],
        "content_mask": ["Hé<|im_end|>🙂", "Yes.<|im_end|>", "And", "No<|im_end|>"],
        "message_spans": [f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages],
    }


def test_masks_of_muse_glimmer(service_of):
    found = spelled(service_of("muse-glimmer"), [user(), assistant("Yes", reasoning_content="Hm")])
    reply = " to=self<|message|>Hm<|eom|><|start|>assistant to=user<|message|>Yes<|eot|>"
    assert found == {
        "loss_mask": [reply],
        "content_mask": ["Hi", reply],
        "message_spans": ["<|start|>user<|message|>Hi<|eot|>", f"<|start|>assistant{reply}"],
    }


def test_loss_mask_leaves_out_what_the_generation_prompt_prefilled(qwen):
    messages = [user(), assistant("One"), user(), assistant(tool_calls=[call()])]
    calling = '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call><|im_end|>'
    assert spelled(qwen, messages, renderer=NO_THINKING)["loss_mask"] == ["One<|im_end|>", calling]


def test_batch_equals_its_conversations_one_by_one(qwen):
    conversations = [{"messages": [user("a " * 99)], "tools": TOOLS}, {"messages": [user(), assistant("b")]}]
    options = {"renderer": NO_THINKING, "include": MASKS}
    results = qwen.ask("/render/batch", conversations=conversations, **options)["results"]
    assert results == [qwen.ask("/render", **each, **options) for each in conversations]


def test_batch_names_the_conversation_that_it_refuses(service_of):
    conversations = [{"messages": [user()]}, {"messages": [user()], "tools": TOOLS}]
    assert (
        service_of("chatml").refusal("/render/batch", conversations=conversations)["param"] == "conversations.1.tools"
    )
