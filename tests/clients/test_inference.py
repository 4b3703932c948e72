import pytest
import transformers
from renderers import Qwen3RendererConfig

from tests.support import CONTEXT, plain_logprobs, serving, tiny_module
from tokenwire.clients import InferenceClient, RenderClient, TeacherClient
from tokenwire.core import ChatMLRendererConfig, InputError, SamplingParams, ServiceError
from tokenwire.services import render

CHAT = [{"role": "user", "content": "Ben, Anna"}]


@pytest.mark.parametrize("temperature", [0.6, 1, 1.3])
async def test_messages_give_exact_ids_tempered_logprobs_versions_and_text(tiny, render_url, policy_url, temperature):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    async with InferenceClient(render_url, policy_url) as client:
        assert client.renderer == ChatMLRendererConfig()
        completions = await client.generate(CHAT, SamplingParams(n=3, max_tokens=4, temperature=temperature, seed=0))
    assert len(completions) == 3
    for each in completions:
        assert each.prompt_ids == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        expected = plain_logprobs(tiny_module(), each.prompt_ids + each.completion_ids, temperature)
        assert each.logprobs == pytest.approx(expected[len(each.prompt_ids) - 1 :], abs=1e-4)
        assert [(span.version, span.start, span.end) for span in each.weight_versions] == [("default", 0, 4)]
        assert each.message.content.replace("\ufffd", "") == tokenizer.decode(each.completion_ids).replace("\ufffd", "")


async def test_score_has_one_value_for_each_id(render_url, policy_url):
    ids = [7, 9, 11, 9]
    async with InferenceClient(render_url, policy_url) as client:
        assert await client.score(ids) == pytest.approx([0, *plain_logprobs(tiny_module(), ids)], abs=1e-4)


async def test_output_is_never_cut_at_the_context_in_silence(render_url, policy_url):
    async with InferenceClient(render_url, policy_url) as client:
        with pytest.raises(InputError, match=f"do not fit the context.*{CONTEXT} tokens"):
            await client.generate(CHAT, SamplingParams(max_tokens=CONTEXT))


async def test_wrong_model_name_is_not_taken_for_a_missing_route(policy_url):
    async with TeacherClient(policy_url, "another", check_model=False) as teacher:
        with pytest.raises(ServiceError, match=r"This server has .*, not another"):
            await teacher.score([5, 6], None)


async def test_clients_own_renderer_takes_effect(qwen3, policy_url):
    off = Qwen3RendererConfig(enable_thinking=False)
    with serving(render.create_app(str(qwen3))) as url:
        async with InferenceClient(url, policy_url, renderer=off) as client, RenderClient(url) as text:
            assert client.renderer == off
            assert (await text.detokenize(await client.render(CHAT))).endswith("<think>\n\n</think>\n\n")


async def test_key_comes_from_the_environment(tiny, monkeypatch):
    with serving(render.create_app(str(tiny), api_key="sesame")) as url:
        async with RenderClient(url) as client:
            with pytest.raises(ServiceError, match=r"401.*TOKENWIRE_API_KEY"):
                await client.tokenize("Ben")
        monkeypatch.setenv("TOKENWIRE_API_KEY", "sesame\n")
        async with RenderClient(url) as client:
            assert await client.detokenize(await client.tokenize("Ben")) == "Ben"


def test_key_that_cannot_be_a_header_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="printable ASCII") as error:
        RenderClient("http://127.0.0.1:1", api_key="hunter2\nmore")
    assert "hunter2" not in str(error.value)
