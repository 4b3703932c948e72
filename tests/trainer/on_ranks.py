"""Run by torchrun. Rank 0 prints what the learner computes on several ranks, beside what one padded batch gives."""

import copy
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch

from tests.gradients import MODELS, mixed_batch, padded_gradient, taught
from tests.support import tiny_module
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import load_recipe
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._ranks import Ranks, collective
from tokenwire.trainer._shard import gathered, local


class Watched(Learner):
    @collective
    def gradient(self, samples):
        self._optimizer.zero_grad()
        loss = self.accumulate([(sample, sample.trained_positions()) for sample in samples]).loss
        return loss, [gathered(each.grad) for each in self._trained.values()]

    @collective
    def loss_of_ids(self, samples):
        """Where the logprob of id n is -n."""
        self._forward = lambda micro: -torch.tensor([float(s.token_ids[t]) for s, at in micro.picks for t in at])
        return self.accumulate([(sample, sample.trained_positions()) for sample in samples]).loss


def start(module, *overrides, served="F32"):
    model = CausalModel(copy.deepcopy(module))
    return Watched.start(model, load_recipe("quickstart", overrides), served, ranks), model.module


def error(learner, module, samples):
    loss, ours = learner.gradient(samples)
    expected_loss, expected = padded_gradient(module, samples, load_recipe("quickstart").loss)
    gaps = [(a - b).abs().max() / min(1, b.abs().max() + 1e-9) for a, b in zip(ours, expected, strict=True)]
    return max(abs(loss - expected_loss), max(gaps).item())


def lead():
    found = {"gradients": {}, "losses": []}
    for kind, settings in MODELS:
        module = tiny_module(kind, vocab_size=61, **settings)  # which two ranks cannot halve
        samples = mixed_batch(module)
        for budget in (30, 1024):
            options = (
                f"batch.micro_batch_tokens={budget}",
                f"trainer.activation_checkpointing={str(budget == 30).lower()}",
            )
            learner, _ = start(module, *options)
            found["gradients"][f"{kind} {budget}"] = error(learner, module, samples[:7])
        found["gradients"][f"{kind}, a rank has no loss token"] = error(learner, module, samples[:1])
    found["share"] = sum(local(each).numel() for each in learner._trained.values()) / module.num_parameters()
    for budget in (1, 1024):
        learner, _ = start(module, f"batch.micro_batch_tokens={budget}")
        found["losses"].append(learner.loss_of_ids([taught([9], [1]), taught([9], [3, 3, 3])]))

    module = tiny_module(vocab_size=61)
    learner, adapted = start(module, "lora={rank=1}")
    found["gradients"]["lora"] = error(learner, adapted, mixed_batch(module))
    learner, _ = start(module, "trainer.dtype=bfloat16", served="BF16")
    found["bfloat16"] = error(learner, module, [taught([5, 6, 7], [8, 9]), taught([5, 6], [3])])

    learner, _ = start(module, "lora={rank=1}")  # one rank holds no row of each first factor
    learner.step(1, [taught([5, 6], [7, 8])])
    with tempfile.TemporaryDirectory() as folder:
        updates, saved = learner.save(Path(folder)), learner.weights().digest()
        learner.step(2, [taught([5, 6], [7, 8])])
        changed = learner.weights().digest()
        learner.load(Path(folder), updates)
    found["reloaded"] = learner.weights().digest() == saved != changed
    Path(sys.argv[1]).write_text(json.dumps(found))


ranks = Ranks()
if ranks.rank:
    ranks.follow()
else:
    with closing(ranks):
        lead()
