import copy
import random

import pytest
import torch

from tests.support import make_sample, plain_logprobs, tiny_module
from tokenwire.core import MismatchError, TrainingError
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import load_recipe
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._loss import Tokens, loss


def learner_for(module, *overrides):
    return Learner(CausalModel(module), load_recipe("quickstart", overrides))


def sampled_by(module, prompt, completion, *, temperature=0.8, **columns):
    logprobs = plain_logprobs(module, prompt + completion, temperature)[len(prompt) - 1 :]
    return make_sample(prompt, completion, logprobs, temperature=temperature, **columns)


def mixed_batch(module):
    """Shared prompts, shared and repeated completions, two temperatures, and all three parts of the loss."""
    rng, samples = random.Random(0), []
    for index in range(18):
        prompt = [*range(10, 30), 40 + index % 3]
        completion = [rng.randrange(3, 5) for _ in range(rng.randint(1, 5))]
        columns = rng.choice(
            [
                {"rl_weights": 1.0, "advantages": rng.uniform(-1, 1)},
                {"ce_weights": 0.5},
                {"ref_kl_weights": 1.0, "reference_logprobs": -2.0},
            ]
        )
        samples.append(sampled_by(module, prompt, completion, temperature=rng.choice([0.8, 1.0]), **columns))
    return samples


def padded_gradient(module, samples, config):
    longest = max(len(sample.token_ids) for sample in samples)
    ids = torch.tensor([sample.token_ids + [0] * (longest - len(sample.token_ids)) for sample in samples])
    logits = module(input_ids=ids, attention_mask=(ids != 0).long(), use_cache=False).logits
    picks = [(sample, sample.trained_positions()) for sample in samples]
    logprobs = [
        (logits[row, t - 1] / sample.temperature).log_softmax(-1)[sample.token_ids[t]]
        for row, (sample, positions) in enumerate(picks)
        for t in positions
    ]
    tokens = Tokens.of(picks)
    value = loss(torch.stack(logprobs), tokens, tokens.counts(), config)
    return value.item(), torch.autograd.grad(value, list(module.parameters()))


@pytest.mark.parametrize("budget", [1, 30, 1024])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("qwen3", {"tie_word_embeddings": False}),
        ("granite", {"logits_scaling": 4.0}),
        ("mistral", {"sliding_window": 16}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_tree_and_padded_gradients_agree(kind, settings, budget):
    module = tiny_module(kind, **settings)
    samples = mixed_batch(module)
    expected_loss, expected = padded_gradient(module, samples, load_recipe("quickstart").loss)
    learner = learner_for(module.train(), f"batch.micro_batch_tokens={budget}")
    value, _, _ = learner.accumulate([(sample, sample.trained_positions()) for sample in samples])
    assert value == pytest.approx(expected_loss, abs=1e-5)
    for parameter, gradient in zip(module.parameters(), expected, strict=True):
        assert (parameter.grad - gradient).abs().max() <= 1e-4 * min(1, gradient.abs().max())


def test_step_runs_each_prefix_once_and_moves_towards_the_advantage():
    module, prompt = tiny_module(), list(range(10, 30))
    good = sampled_by(module, prompt, [5, 6, 2], rl_weights=1.0, advantages=1.0)
    bad = sampled_by(module, prompt, [5, 7, 2], rl_weights=1.0, advantages=-1.0)
    update = learner_for(module).step(11, [good, bad, sampled_by(module, prompt, [8, 9, 2])])
    assert (update.tree_tokens, update.loss_tokens, update.lr) == (20 + 3, 6, pytest.approx(0.5e-5))
    assert sum(plain_logprobs(module, good.token_ids, 0.8)[-2:]) > sum(good.sampler_logprobs[-2:])
    assert sum(plain_logprobs(module, bad.token_ids, 0.8)[-2:]) < sum(bad.sampler_logprobs[-2:])


def unchanged(module, before):
    return all(tensor.equal(before[name]) for name, tensor in module.state_dict().items())


def test_flat_batch_changes_nothing_even_with_momentum():
    module = tiny_module()
    learner = learner_for(module)
    learner.step(1, mixed_batch(module))
    before = copy.deepcopy(module.state_dict())
    update = learner.step(2, [sampled_by(module, [5, 6], [7, 8])] * 20)
    assert (update.loss, update.grad_norm, update.loss_tokens) == (0, 0, 0)
    assert unchanged(module, before)


@pytest.mark.parametrize("columns", [{}, {"rl_weights": 1.0, "advantages": 1.0}], ids=["flat", "trained"])
def test_untempered_logprobs_stop_the_step_before_the_weights_change(columns):
    module = tiny_module()
    sample = make_sample([5], [6, 7], plain_logprobs(module, [5, 6, 7]), temperature=0.8, **columns)
    with pytest.raises(MismatchError, match="Step 3"):
        learner_for(module).step(3, [sample])
    assert unchanged(module, tiny_module().state_dict())


def test_gradient_that_is_not_finite_is_not_applied():
    module = tiny_module()
    with pytest.raises(TrainingError, match="not finite"):
        learner_for(module).step(1, [sampled_by(module, [5], [6], rl_weights=1.0, advantages=1e300)])
    assert unchanged(module, tiny_module().state_dict())


def test_small_steps_add_up_under_a_bfloat16_policy_while_the_model_is_what_is_served():
    module = tiny_module(num_hidden_layers=1)
    recipe = load_recipe("quickstart", ["optim={lr=1e-4, schedule='constant', weight_decay=0.0}", "steps=60"])
    learner, norm = Learner(CausalModel(module), recipe, "BF16"), module.model.norm.weight
    moved = []
    for step in range(1, 61):
        learner.step(step, [make_sample([5, 6], [7], ce_weights=1.0)])
        assert all(torch.equal(each, each.bfloat16().float()) for each in module.parameters())
        moved.append((norm - 1).abs().max().item())
    assert moved[10] == 0 < moved[-1]  # half of bfloat16's spacing below 1 is 20 such steps
