import copy
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from tests.gradients import MODELS, mixed_batch, padded_gradient, sampled_by, taught
from tests.support import VOCAB, make_sample, plain_logprobs, tiny_module
from tokenwire.core import MismatchError, PrefixTree, TrainingError
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import load_recipe
from tokenwire.trainer import _attention, _scorer
from tokenwire.trainer._layout import MicroBatch
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._shard import local


def learner_for(module, *overrides):
    return Learner.start(CausalModel(module), load_recipe("quickstart", overrides))


@pytest.mark.parametrize("budget", [1, 30, 1024])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *MODELS,
        ("granite", {"logits_scaling": 4.0}),
        ("gemma2", {"sliding_window": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("llama", {"_attn_implementation": "eager"}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_tree_and_padded_gradients_agree(kind, settings, budget, monkeypatch):
    """The middle budget also has every pass run again for the backward one, in small blocks and chunks."""
    if budget == 30:
        monkeypatch.setattr(_attention, "_BLOCK", 7)
        monkeypatch.setattr(_attention, "_MOST_KEYS_KEPT", 0)
        monkeypatch.setattr(_scorer, "_LOGITS_AT_ONCE", 2 * VOCAB)
    module = tiny_module(kind, **settings)
    samples = mixed_batch(module)
    expected_loss, expected = padded_gradient(module, samples, load_recipe("quickstart").loss)
    again = ["trainer.activation_checkpointing=true"] * (budget == 30)
    learner = learner_for(module.train(), f"batch.micro_batch_tokens={budget}", *again)
    traits, fallback = learner._scorer.traits, kind in ("mistral", "gemma2", "lfm2")
    assert (bool(learner.notes), traits.own_head) == (fallback, False)
    assert traits.blocks == (not fallback and "_attn_implementation" not in settings)
    value = learner.accumulate([(sample, sample.trained_positions()) for sample in samples]).loss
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
    learner, norm = Learner.start(CausalModel(module), recipe, "BF16"), module.model.norm.weight
    moved = []
    for step in range(1, 61):
        learner.step(step, [taught([5, 6], [7])])
        assert all(torch.equal(each, each.bfloat16().float()) for each in module.parameters())
        moved.append((norm - 1).abs().max().item())
    assert moved[10] == 0 < moved[-1]  # half of bfloat16's spacing below 1 is 20 such steps


@pytest.mark.parametrize(("dtype", "served"), [("float32", "F32"), ("float32", "BF16"), ("bfloat16", "BF16")])
def test_100_steps_at_1e_6_move_a_weight_of_1_by_1e_4(dtype, served):
    module = tiny_module(num_hidden_layers=1, hidden_size=16, intermediate_size=16)
    optim = "optim={lr=1e-6, schedule='constant', weight_decay=0.0}"
    learner = Learner.start(CausalModel(module), load_recipe("quickstart", [optim, f"trainer.dtype={dtype}"]), served)
    for step in range(1, 101):
        learner.step(step, [taught([5, 6], [7])])
    master = local(learner._optimizer.tensors()["weights/model.norm.weight"])
    assert (master - 1).abs().median().item() == pytest.approx(1e-4, rel=0.05)


def test_stale_samples_are_trained_on_and_only_fresh_ones_must_match():
    module = tiny_module()
    fresh = sampled_by(module, [5, 6], [7, 8])
    old = make_sample([5, 6], [7, 8], [each - 0.1 for each in fresh.sampler_logprobs[2:]], temperature=0.8)
    old = replace(old, stale=True, rl_weights=[0, 0, 1, 1], advantages=[0, 0, 1, 1])
    with pytest.raises(MismatchError):
        learner_for(tiny_module()).step(1, [old, replace(fresh, temperature=1.0)])
    update = learner_for(module).step(1, [old, fresh])
    assert update.mismatch_kl < 1e-9 < update.grad_norm
    assert update.off_policy_kl == pytest.approx(math.exp(0.1) - 1.1, rel=1e-3)


def test_memory_for_the_backward_pass_has_no_logits_and_no_square_of_the_length(monkeypatch):
    def kept_bytes(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        micro = MicroBatch(
            [(each, each.trained_positions()) for each in (taught([1] * length, [n] * length) for n in (2, 3))]
        )
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            graph = learner._scorer(micro)
        assert graph.requires_grad
        return sum(storages.values())

    monkeypatch.setattr(_scorer, "_LOGITS_AT_ONCE", 50 * 20_000)
    monkeypatch.setattr(_attention, "_MOST_KEYS_KEPT", 256)
    learner = learner_for(tiny_module(vocab_size=20_000), "trainer.activation_checkpointing=false")
    short, long = kept_bytes(200), kept_bytes(2000)
    assert long <= 10.1 * short  # the trees have 598 and 5,998 nodes
    assert long < 4000 * 20_000 * 4 / 4  # a quarter of the logits
    learner = learner_for(tiny_module(vocab_size=20_000))
    assert kept_bytes(2000) < long / 5


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_block_mask_of_flex_attention_is_the_trees():
    tree, rng = PrefixTree(), random.Random(0)
    for _ in range(12):
        tree.add(rng.choices(range(2), k=40))
    query, key, value = torch.randn(3, 1, 2, len(tree), 16, generator=torch.Generator().manual_seed(0))
    ours = flex_attention(query, key, value, block_mask=_attention.TreeLayout(tree, torch.device("cpu"))._block_mask)
    plain = torch.nn.functional.scaled_dot_product_attention(query, key, value, torch.from_numpy(tree.mask()))
    assert torch.allclose(ours, plain, atol=1e-5)
