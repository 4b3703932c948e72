"""The model and the batches that the benchmarks of the update and the push share. Nothing is downloaded."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from tokenwire.rollouts import Sample

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GROUPS = 8
GROUP_SIZE = 8
SIZES: dict[str, dict[str, int]] = {
    "qwen3-0.6b": {
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "tiny": {
        "vocab_size": 512,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
}


@dataclass(frozen=True)
class Workload:
    """The lengths in a batch: of the prefix that all rollouts share, of a group's own prompt, and of a reply."""

    shared: int
    prompt: tuple[int, int]
    reply: tuple[int, int]


WORKLOADS = {
    "maths": Workload(shared=0, prompt=(130, 330), reply=(300, 1500)),
    "agent": Workload(shared=2000, prompt=(500, 1500), reply=(200, 600)),
}


@dataclass(frozen=True)
class Rollout:
    prompt: list[int]
    reply: list[int]
    advantage: float


def qwen3_config(size: str, **changes: Any) -> Any:
    settings = SIZES[size] | {"tie_word_embeddings": True, "max_position_embeddings": 40_960} | changes
    return transformers.AutoConfig.for_model("qwen3", **settings)


def random_model(config: Any) -> Any:
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def byte_tokenizer() -> Any:
    """ChatML over single bytes. To it, the model's other ids are padding."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_CHATML
    )


def rollouts(workload: str, vocab_size: int, seed: int, shrink: int = 1) -> list[Rollout]:
    """One batch of random ids, with every length divided by `shrink`."""
    lengths = WORKLOADS[workload]
    rng = np.random.default_rng(seed)

    def draw(low: int, high: int) -> list[int]:
        ids: list[int] = rng.integers(1, vocab_size, rng.integers(low, high + 1) // shrink).tolist()
        return ids

    shared = draw(lengths.shared, lengths.shared)
    prompts = [shared + draw(*lengths.prompt) for _ in range(GROUPS)]
    return [Rollout(prompt, draw(*lengths.reply), rng.normal()) for prompt in prompts for _ in range(GROUP_SIZE)]


def count_tokens(batch: list[Rollout]) -> int:
    """Each rollout counts in full, with its prompt."""
    return sum(len(rollout.prompt) + len(rollout.reply) for rollout in batch)


def as_sample(rollout: Rollout, vocab_size: int) -> Sample:
    """As if a uniform policy had sampled it. It is marked stale, so that it need not match the trainer's logprobs."""
    replied = np.arange(len(rollout.prompt) + len(rollout.reply)) >= len(rollout.prompt)
    return replace(
        Sample.plain(rollout.prompt + rollout.reply),
        sampled_mask=replied,
        sampler_logprobs=-np.log(vocab_size) * replied,
        advantages=np.where(replied, rollout.advantage, 0.0),
        rl_weights=replied.astype(np.float64),
        stale=True,
    )
