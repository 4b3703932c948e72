"""Several sampled turns through the real services, on tiny random models."""

import pytest

from tests.conversations import TOOLS, result, user
from tests.support import plain_logprobs, serving, tiny_module
from tokenwire.clients import InferenceClient
from tokenwire.core import MuseGlimmerRendererConfig, SamplingParams, parse_renderer
from tokenwire.services import embedded

CONFIGS = [
    parse_renderer({"name": "qwen3", "enable_thinking": False}),
    MuseGlimmerRendererConfig(reasoning_strength="low"),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.name)
async def test_each_turn_starts_with_the_last_and_one_pass_gives_every_logprob(config, url_of, reference_of, tmp_path):
    module = tiny_module(vocab_size=len(reference_of(config.name)), hidden_size=16, max_position_embeddings=4096)
    module.save_pretrained(tmp_path)
    with serving(embedded.create_app(str(tmp_path))) as policy:
        async with InferenceClient(url_of(config.name), policy, renderer=config) as client:
            sampling = SamplingParams(max_tokens=12, seed=0)
            turns = await client.generate([user()], sampling, tools=TOOLS[:1])
            for message in (result() | {"name": "look_up"}, user("Go on.")):
                bridged = await client.bridge(turns[-1], [message], tools=TOOLS[:1])
                turns += await client.sample(bridged.token_ids, sampling, tools=TOOLS[:1])

    ids = turns[-1].prompt_ids + turns[-1].completion_ids
    logprobs = [0.0, *plain_logprobs(module, ids)]
    for turn in turns:
        start, end = len(turn.prompt_ids), len(turn.prompt_ids) + len(turn.completion_ids)
        assert ids[:end] == turn.prompt_ids + turn.completion_ids
        assert turn.logprobs == pytest.approx(logprobs[start:end], abs=1e-4)
        assert turn.message.content
