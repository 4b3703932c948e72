"""The loop against live services in this process, where faults can be put in."""

import json
import shutil

import pytest

from tests.support import read_rows, serving, tiny_module
from tokenwire.clients import InferenceClient, WeightsClient
from tokenwire.core import InputError, MismatchError, NoSignalError, ServiceError
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import load_recipe
from tokenwire.rollouts.environments._reverse import Reverse
from tokenwire.services import embedded
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._loop import train


@pytest.fixture
def run(tmp_path, render_url, policy_url):
    async def run(model, *overrides, out="run", policy_url=policy_url):
        recipe = load_recipe("quickstart", [f"model={model}", "steps=3", "batch.prompts=4", *overrides])
        async with InferenceClient(render_url, policy_url) as client, WeightsClient(policy_url) as policy:
            await train(recipe, model, RunFolder(tmp_path / out, recipe), client, policy)
        return tmp_path / out

    return run


async def test_seed_decides_the_run(run, undecided):
    first, again, other = [await run(undecided, f"seed={seed}", out=f"run{i}") for i, seed in enumerate([1, 1, 2])]
    assert (
        read_rows(first / "samples.jsonl") == read_rows(again / "samples.jsonl") != read_rows(other / "samples.jsonl")
    )


async def test_environments_take_turns_each_with_its_own_algorithm(run, undecided):
    out = await run(undecided, "env=[{type='reverse'}, {type='reverse', name='plain', algo={type='grpo'}}]")
    assert [row["env"] for row in read_rows(out / "eval.jsonl")] == ["reverse", "plain"] * 2
    rows = [row for row in read_rows(out / "samples.jsonl") if row["split"] == "train"]
    plain, divided = ([abs(row["advantage"]) for row in rows if row["env"] == env] for env in ("plain", "reverse"))
    assert len(plain) == len(divided) == 3 * 2 * 8
    assert 0 < max(plain) < 1 < max(divided)


async def test_run_that_never_sees_a_signal_stops_and_says_so(run, tiny, tmp_path):
    with pytest.raises(NoSignalError, match="in 10 steps"):
        await run(tiny, "steps=50")
    assert len(read_rows(tmp_path / "run/metrics.jsonl")) == 10
    assert not (tmp_path / "run/model").exists()


async def test_solved_task_takes_flat_steps_and_exports(run, tiny, monkeypatch):
    async def always_right(self, task, replies):
        return [1.0] * len(replies)

    monkeypatch.setattr(Reverse, "rewards", always_right)
    out = await run(tiny)
    assert [(row["policy_version"], row["loss"]) for row in read_rows(out / "metrics.jsonl")] == [
        (0, 0),
        (1, 0),
        (2, 0),
    ]
    assert CausalModel.load(out / "model").weights().digest() == CausalModel(tiny_module()).weights().digest()


async def test_weights_of_another_trainer_stop_the_run(run, undecided, monkeypatch):
    push = WeightsClient.push

    async def push_and_be_overtaken(self, weights, *, version):
        await push(self, weights, version="other:1" if version.endswith(":1") else version)

    monkeypatch.setattr(WeightsClient, "push", push_and_be_overtaken)
    with pytest.raises(MismatchError, match="sampled from weights other:1"):
        await run(undecided)


async def test_server_that_drops_a_push_stops_the_run(run, undecided, monkeypatch):
    monkeypatch.setattr(CausalModel, "assign", lambda self, weights: None)
    with pytest.raises(ServiceError, match="push was not applied"):
        await run(undecided)


async def test_server_with_the_same_weights_but_another_config_stops_the_run(run, undecided, tmp_path):
    path = shutil.copytree(undecided, tmp_path / "other") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "gelu"}))
    with serving(embedded.create_app(str(path.parent))) as url, pytest.raises(MismatchError, match="Step 1"):
        await run(undecided, policy_url=url)


async def test_render_service_with_another_tokenizer_is_refused(run, smollm2):
    with pytest.raises(InputError, match="The render service has the tokenizer of"):
        await run(smollm2)
