import pytest

from tests.support import algorithm_cases
from tokenwire.clients import Completion
from tokenwire.core import ParsedMessage
from tokenwire.rollouts._trace import Task, Trace
from tokenwire.rollouts.algorithms._grpo import GrpoConfig


def trace(reward, ids=(7, 2), **flags):
    completion = Completion(
        prompt_ids=[1, 2, 3],
        completion_ids=list(ids),
        logprobs=[-1.0] * len(ids),
        weight_versions=[],
        finish_reason="stop",
        message=ParsedMessage(content=""),
    )
    return Trace(env="e", task=Task(prompt=[], answer=""), completion=completion, reward=reward, **flags)


@pytest.mark.parametrize(("inputs", "expected"), algorithm_cases("advantage"))
def test_advantages_equal_the_reference(inputs, expected):
    algorithm = GrpoConfig(**inputs["algorithm"]).build()
    for group, advantages in zip(inputs["groups"], expected["advantages"], strict=True):
        assert algorithm.score_group([trace(**each) for each in group]) == pytest.approx(advantages, abs=1e-6)


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize("reward", [0.1, 0.35, 0.7])
@pytest.mark.parametrize("size", [3, 8])
def test_flat_group_has_exactly_no_advantage(size, reward, divide):
    assert GrpoConfig(divide_by_std=divide).build().score_group([trace(reward)] * size) == [0] * size


def test_advantages_can_be_divided_by_the_groups_spread():
    advantages = GrpoConfig(divide_by_std=True).build().score_group([trace(0), trace(2), trace(4)])
    assert advantages == pytest.approx([-1, 0, 1], abs=1e-4)


def test_loss_mask_comes_from_who_sampled_a_token_and_not_from_its_id():
    algorithm = GrpoConfig().build()
    assert algorithm.sample(trace(1, [2, 8, 2]), 0.5, 1.0).trained_positions() == [3, 4, 5]
    assert algorithm.sample(trace(1, [2, 8, 2]), 0.0, 1.0).trained_positions() == []
