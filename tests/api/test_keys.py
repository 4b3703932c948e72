"""Users' code and other people's servers get no key that is not theirs."""

import json
import os
from pathlib import Path

from tests.support import serving
from tokenwire import api
from tokenwire.services import embedded, render

CODE = """
import json, os, pathlib

def note(when):
    seen = sorted(os.environ.keys() & {"TOKENWIRE_API_KEY", "TEACHER_KEY", "TEAM", "JUDGE_KEY"})
    pathlib.Path(__file__).with_name(f"{when}-{os.getpid()}.seen").write_text(json.dumps(seen))

def reward(completions, **kwargs):
    note("reward")
    return [float(index % 2) for index in range(len(completions))]

note("import")
"""


def test_keys_reach_their_servers_and_not_the_users_code(tiny, monkeypatch):
    variables = {"TOKENWIRE_API_KEY": "ours", "TEACHER_KEY": "theirs", "TEAM": "a", "JUDGE_KEY": "the user's"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Path("spying.py").write_text(CODE)
    Path("rows.jsonl").write_text('{"prompt": "Ben"}\n')
    with (
        serving(render.create_app(str(tiny), api_key="ours")) as render_url,
        serving(embedded.create_app(str(tiny), api_key="ours")) as policy_url,
        serving(embedded.create_app(str(tiny), frozen=True, api_key="theirs")) as url,
    ):
        teacher = {"name": str(tiny), "base_url": url, "api_key_var": "TEACHER_KEY", "headers_from_env": {"X": "TEAM"}}
        recipe = {
            "model": str(tiny),
            "steps": 1,
            "algo": {"type": "sft", "teacher": teacher},
            "batch": {"prompts": 1, "group_size": 2},
            "sampling": {"max_tokens": 2},
            "env": [{"type": "dataset", "path": "rows.jsonl", "eval_size": 0, "reward": "spying.py:reward"}],
            "render": {"url": render_url},
            "policy": {"urls": [policy_url]},
        }
        api.train(recipe)
    seen = {path.name: json.loads(path.read_text()) for path in Path().glob("*.seen")}
    assert any(name.startswith("reward") for name in seen)
    assert all(names == ["JUDGE_KEY"] for names in seen.values())
    assert variables.items() <= os.environ.items()


def test_key_that_a_run_makes_up_goes_to_no_server_of_the_recipes(served):
    def watched(app):
        async def watch(scope, receive, send):
            keys.append(dict(scope.get("headers", ())).get(b"authorization"))
            await app(scope, receive, send)

        watch.state = app.state
        return serving(watch)

    keys = []
    with (
        watched(render.create_app(served["model"])) as render_url,
        watched(embedded.create_app(served["model"])) as policy_url,
    ):
        api.evaluate("quickstart", served | {"render.url": render_url, "policy.urls": [policy_url]})
    assert set(keys) == {None}
