import json

import numpy as np
import pytest

from tokenwire.core import InputError
from tokenwire.rollouts.data import Row, read_prompt

CHAT = [{"role": "system", "content": 'Be "brief".\n'}, {"role": "user", "content": "It's }\n { here"}]


def prompt(value):
    return read_prompt(Row({"Prompt": value}, "a.csv, line 7"), "prompt")


@pytest.mark.parametrize("cell", [CHAT, json.dumps(CHAT), json.dumps(CHAT, indent=1), repr(CHAT), str(np.array(CHAT))])
def test_messages_read_alike_from_a_list_from_json_and_from_pandas(cell):
    assert prompt(cell) == CHAT


@pytest.mark.parametrize("text", [" hi ", "[1, 2]", "[]", "[INST] hi", '[{"a": 1}]', '[{"role": "cook"}] Who is it?'])
def test_other_text_stays_as_it_is(text):
    assert prompt(text) == text


def test_messages_are_brought_into_the_standard_shape():
    message = {"role": "Human", "content": [{"type": "text", "text": "hi"}], "name": None}
    assert prompt([message]) == [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        (None, "Prompt is empty"),
        (" \n", "Prompt is empty"),
        ([], "Prompt is empty"),
        ([{"role": "user", "content": ""}], "every message in Prompt is empty"),
        (7, "Prompt should be text or a list of chat messages, not 7"),
        (["hi"], "Prompt.0 should be a table"),
        ('[{"role": "usr", "content": "hi"}]', "Prompt.0.role should be"),
        ([{"role": "user", "text": "hi"}], "Prompt.0.text is not a known key"),
        ("cut \ud83d", "Prompt has half of a character"),
    ],
    ids=ascii,
)
def test_wrong_prompt_is_refused_with_its_place(cell, complaint):
    with pytest.raises(InputError, match=f"^a.csv, line 7: {complaint}"):
        prompt(cell)
