"""What opsd has scored, in every family."""

from types import SimpleNamespace

import pytest

from tests.conversations import user
from tokenwire.clients import Completion
from tokenwire.core import ParsedMessage
from tokenwire.core._renderer import RENDERER_FAMILIES
from tokenwire.rollouts import Models, Task, Trace, Turn
from tokenwire.rollouts._sample import branches
from tokenwire.rollouts.algorithms._opsd import OpsdConfig

SAMPLED = [70, 71, 72]


@pytest.mark.parametrize("family", RENDERER_FAMILIES)
async def test_hint_adds_no_second_system_message_and_no_second_bos(service_of, family):
    service, scored = service_of(family), []

    async def render(messages, tools):
        return service.render(messages)

    async def score(ids, cache_salt):
        scored.append(ids)
        return [-float(token) for token in ids]

    async def hinted(messages, placement):
        done = Completion(
            prompt_ids=service.render(messages),
            completion_ids=SAMPLED,
            logprobs=[0.0] * 3,
            weight_versions=[],
            finish_reason="length",
            message=ParsedMessage(content=""),
        )
        task = Task(prompt=messages, info={"demonstration": "HINT"})
        (branch,) = branches(Trace(env="e", task=task, turns=[Turn(messages=messages, completion=done)]))
        algorithm = OpsdConfig(placement=placement, template="{demonstration}").build()
        sample = await algorithm.sample(branch, 0.0, Models(SimpleNamespace(render=render, score=score)))
        assert (scored[-1][-3:], sample.reference_logprobs[-3:]) == (SAMPLED, [-70, -71, -72])
        return service.decode(done.prompt_ids), service.decode(scored[-1][:-3])

    for messages in ([{"role": "system", "content": "RULES"}, user("ASK")], [user("ASK")]):
        ruled = len(messages) == 2
        plain, text = await hinted(messages, "user")
        assert text == plain.replace("ASK", "ASK\n\nHINT")
        plain, text = await hinted(messages, "system")
        with_rules = service.decode(service.render([{"role": "system", "content": "RULES"}, user("ASK")]))
        assert text == with_rules.replace("RULES", "HINT\n\nRULES" if ruled else "HINT")
        plain, text = await hinted(messages, "exchange")
        assert text.index("ASK") < text.index("HINT") < text.rindex("ASK")
        assert text.count(plain[: plain.index("ASK")][:40]) == 1 or not ruled
        assert (text.count("RULES"), text.endswith(plain[plain.index("ASK") :])) == (ruled, True)
