"""Batches for the learner, and their gradient as a padded batch gives it."""

import random
from dataclasses import replace

import torch

from tests.support import make_sample, plain_logprobs
from tokenwire.trainer._loss import Tokens, loss

MODELS = [
    ("llama", {"attention_dropout": 0.5}),
    ("qwen3", {"tie_word_embeddings": False}),
    ("mistral", {"sliding_window": 16}),
    ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
]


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
    return value.item(), torch.autograd.grad(value, [each for each in module.parameters() if each.requires_grad])


def taught(prompt, completion):
    """A sample that only `ce` trains, and that no sampler's logprobs are compared with."""
    return replace(make_sample(prompt, completion, ce_weights=1.0), sampled_mask=[False] * len(prompt + completion))
