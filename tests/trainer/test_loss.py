import math

import pytest
import torch
from pydantic import TypeAdapter

from tests.support import algorithm_cases, make_sample
from tokenwire.recipe._training import DppoLoss, IcepopLoss, IpoLoss, LossConfig
from tokenwire.rollouts._sample import Sample
from tokenwire.trainer._layout import MicroBatch
from tokenwire.trainer._loss import Tokens, loss, mismatch_kl


def tokens_of(samples):
    return Tokens.of([(sample, sample.trained_positions()) for sample in samples])


@pytest.mark.parametrize(("inputs", "expected"), algorithm_cases("loss"))
def test_loss_and_gradient_equal_the_reference(inputs, expected):
    config, samples, logprobs = TypeAdapter(LossConfig).validate_python(inputs["rl_loss"]), [], []
    for columns in map(dict, inputs["sequences"]):
        logprobs.append(torch.tensor(columns.pop("trainer_logprobs"), dtype=torch.float64, requires_grad=True))
        zeros = [0] * len(logprobs[-1])
        samples.append(Sample(token_ids=zeros, temperature=1, **{key: v or zeros for key, v in columns.items()}))
    counts = tokens_of(samples).counts()
    shares = [
        loss(
            torch.cat([logprobs[i][samples[i].trained_positions()] for i in micro]),
            tokens_of([samples[i] for i in micro]),
            counts,
            config,
        )
        for micro in inputs["micro_batches"]
    ]
    sum(shares).backward()
    assert counts._asdict() == expected["token_counts"]
    assert [share.item() for share in shares] == pytest.approx(expected["loss_per_micro_batch"], abs=1e-9)
    assert sum(shares).item() == pytest.approx(expected["loss"], abs=1e-9)
    for ours, theirs in zip(logprobs, expected["grad_trainer_logprobs"], strict=True):
        assert ours.grad.tolist() == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize(("inputs", "expected"), algorithm_cases("logprobs"))
def test_logprobs_equal_the_reference(inputs, expected):
    logits, ids = torch.tensor(inputs["logits"], dtype=torch.float64), inputs["token_ids"]
    sample = make_sample(ids[:1], ids[1:], temperature=inputs["temperature"])
    micro = MicroBatch([(sample, sample.sampled_positions())])
    ours = micro.logprobs(logits[micro.nodes], lambda rows: rows, chunk=2)
    assert [None, *ours.tolist()] == pytest.approx(expected["trainer_logprobs"], abs=1e-9)


@pytest.mark.parametrize("config", [IpoLoss(), DppoLoss(kl_tau=0), IcepopLoss()])
def test_token_far_outside_the_trust_region_adds_nothing_and_no_nan(config):
    tokens = tokens_of([make_sample([1], [2], [-9999.0], advantages=1.0, rl_weights=1.0)])
    logprobs = torch.tensor([-0.1], requires_grad=True)
    value = loss(logprobs, tokens, tokens.counts(), config)
    value.backward()
    assert (value.item(), logprobs.grad.item()) == (0, 0)


def test_icepop_keeps_the_ratios_in_its_range():
    tokens = tokens_of([make_sample([1], [2] * 4, [-3.0] * 4, advantages=1.0, rl_weights=1.0)])
    logprobs = torch.tensor([0.19, 0.21, 4.9, 5.1]).log() - 3
    assert loss(logprobs, tokens, tokens.counts(), IcepopLoss()).item() == pytest.approx(-(0.21 + 4.9) / 4)


def test_mismatch_is_ratio_less_log_ratio_less_one():
    values = mismatch_kl(torch.tensor([-1.0, -2.0]), torch.tensor([-1.0, -1.5]))
    assert values.tolist() == pytest.approx([0, math.exp(-0.5) + 0.5 - 1])
