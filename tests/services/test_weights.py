import socket

import httpx
import pytest
import safetensors.torch
import torch

from tests.support import plain_logprobs, serving, tiny_module
from tokenwire.clients import InferenceClient, WeightsClient
from tokenwire.core import SamplingParams, ServiceError
from tokenwire.models._causal import CausalModel
from tokenwire.services import embedded

IDS = list(range(5, 45))


def other_file(**changes):
    tensors = {name: parameter.detach() for name, parameter in tiny_module(seed=1).named_parameters()} | changes
    return safetensors.torch.save({name: tensor for name, tensor in tensors.items() if tensor is not None})


async def assert_serves(module, version, render_url, policy_url):
    async with InferenceClient(render_url, policy_url) as client:
        assert (await client.score(IDS))[1:] == pytest.approx(plain_logprobs(module, IDS), abs=1e-4)
        (completion,) = await client.sample(IDS, SamplingParams(max_tokens=1))
        assert completion.weight_versions[0].version == version


async def test_change_to_a_tied_embedding_alone_reaches_the_head(render_url, policy_url):
    module = tiny_module()
    await assert_serves(module, "default", render_url, policy_url)
    with torch.no_grad():
        module.lm_head.weight[100:] *= 3  # no id of the prompt, so only the head can show it
    weights = CausalModel(module).weights()
    async with WeightsClient(policy_url) as policy:
        await policy.push(weights, version="run:1")
        assert (await policy.info()).digest == weights.digest()
    await assert_serves(module, "run:1", render_url, policy_url)


async def test_file_from_safetensors_is_served_only_after_a_commit_with_its_digest(render_url, policy_url):
    url = f"{policy_url}/weights/v1"
    digest = httpx.put(url, content=other_file()).json()["digest"]
    assert httpx.post(f"{url}/commit", json={"digest": "0" * 32}).status_code == 409
    assert httpx.post(f"{policy_url}/weights/v2/commit", json={"digest": digest}).status_code == 409
    await assert_serves(tiny_module(), "default", render_url, policy_url)
    for _ in range(2):
        assert httpx.post(f"{url}/commit", json={"digest": digest}).json() == {"version": "v1", "digest": digest}
    await assert_serves(tiny_module(seed=1), "v1", render_url, policy_url)


async def test_bad_push_names_its_fault_and_leaves_the_old_version_serving(render_url, policy_url):
    norm = "model.norm.weight"
    faults = {
        f"{norm} is missing": other_file(**{norm: None}),
        f"{norm} is F32[3], but the model's is F32[64]": other_file(**{norm: torch.ones(3)}),
        f"{norm} is BF16[64]": other_file(**{norm: torch.ones(64, dtype=torch.bfloat16)}),
        "extra is not in the model": other_file(extra=torch.ones(1)),
        "ended 10 bytes early": other_file()[:-10],
        "goes on after": other_file() + b"x",
        "does not start with the length": b"PK\x03\x04 a pickle in a zip",
        "header cannot be read": (2).to_bytes(8, "little") + b"[]",
    }
    for message, body in faults.items():
        response = httpx.put(f"{policy_url}/weights/v1", content=body)
        assert response.status_code == 400
        assert message in response.json()["error"]["message"]
    await assert_serves(tiny_module(), "default", render_url, policy_url)


async def test_push_that_breaks_off_changes_nothing_and_can_be_repeated(render_url, policy_url):
    body = other_file()
    with socket.create_connection(("127.0.0.1", httpx.URL(policy_url).port)) as connection:
        head = f"PUT /weights/v1 HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body[: len(body) // 2])
    await assert_serves(tiny_module(), "default", render_url, policy_url)
    async with WeightsClient(policy_url) as policy:
        await policy.push(CausalModel(tiny_module(seed=1)).weights(), version="v1")
    await assert_serves(tiny_module(seed=1), "v1", render_url, policy_url)


async def test_refusal_reaches_a_client_that_is_still_sending(policy_url):
    async with WeightsClient(policy_url) as policy:
        with pytest.raises(ServiceError, match=r"do not fit the served model: model\.embed_tokens"):
            await policy.push(CausalModel(tiny_module(vocab_size=200_000)).weights(), version="v1")


async def test_teacher_takes_no_weights(tiny):
    with serving(embedded.create_app(str(tiny), frozen=True)) as url:
        assert httpx.get(f"{url}/v1/models").status_code == 200
        async with WeightsClient(url) as teacher:
            with pytest.raises(ServiceError, match=r"(?s)404.*is it a teacher"):
                await teacher.push(CausalModel(tiny_module()).weights(), version="v1")
