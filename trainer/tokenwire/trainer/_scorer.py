"""The trainer's forward pass: a micro-batch in, its logprobs out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tokenwire.core import PrefixTree
from tokenwire.models._causal import BRANCH, TRUNK, CausalModel, dense_mask
from tokenwire.trainer import _attention
from tokenwire.trainer._layout import MicroBatch

_LOGITS_AT_ONCE = 2**25


@dataclass(frozen=True)
class Traits:
    """What a model allows. `blocks`: its attention can be replaced. `own_head`: only it can make its logits."""

    no_tree_reason: str | None
    blocks: bool = False
    own_head: bool = True

    @classmethod
    @torch.no_grad()
    def of(cls, model: CausalModel) -> "Traits":
        """Each shortcut is taken only if it gives the logits of a plain pass."""
        traits, tree, plain = cls(model.no_tree_reason), PrefixTree(), model.plain_logits(BRANCH)
        if not model.no_tree_reason:
            tree.add(TRUNK)
        nodes = tree.add(BRANCH)
        replaceable = not model.no_tree_reason and model.config._attn_implementation == "sdpa"
        for tried in ({"own_head": False}, {"blocks": replaceable}):
            candidate = replace(traits, **tried)
            try:
                scorer = Scorer(model.module, candidate)
                if (scorer.head(scorer.states(tree, nodes)) - plain).abs().max() <= 1e-5 * plain.abs().max():
                    traits = candidate
            except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
                pass
        if replaceable:
            model.module.set_attn_implementation("sdpa")
        return traits


class Scorer(torch.nn.Module):
    """A pass of more than `recompute_above` tokens keeps only each layer's input, and runs the layer again later."""

    def __init__(self, module: Any, traits: Traits, *, recompute_above: int | None = None, flex: bool = False) -> None:
        super().__init__()
        self.module, self.traits = module, traits
        self._config = module.config.get_text_config()
        self._recompute_above, self._recompute, self._flex = recompute_above, False, flex
        if traits.blocks:
            module.set_attn_implementation(_attention.NAME)
        if recompute_above is not None:
            # transformers' own switch works only in training mode, which would also turn dropout on.
            for layer in self.layers():
                layer.forward = partial(self._run_layer, layer.forward)

    def layers(self) -> list[Any]:
        return [each for each in self.module.modules() if isinstance(each, GradientCheckpointingLayer)]

    def forward(self, micro: MicroBatch) -> Tensor:
        chunk = max(_LOGITS_AT_ONCE // self._config.vocab_size, 1)
        return micro.logprobs(self.states(micro.tree, micro.nodes), self.head, chunk)

    def states(self, tree: PrefixTree, nodes: list[int]) -> Tensor:
        """For each of `nodes`, what `head` makes its logits of."""
        weight = self.module.get_input_embeddings().weight
        tokens, depths, rows = (torch.tensor(each, device=weight.device) for each in (tree.tokens, tree.depths, nodes))
        inputs: dict[str, Any] = {"input_ids": tokens[None], "use_cache": False}
        if self.traits.blocks:
            # Any mask of four dimensions keeps transformers from making one.
            layout = _attention.TreeLayout(tree, weight.device, flex=self._flex)
            inputs |= {
                "position_ids": depths[None],
                "attention_mask": weight.new_zeros(1, 1, 1, 1),
                "tree_layout": layout,
            }
        elif not self.traits.no_tree_reason:
            inputs |= {"position_ids": depths[None], "attention_mask": dense_mask(tree, 0, weight.dtype, weight.device)}
        self._recompute = torch.is_grad_enabled() and len(tree) > (self._recompute_above or 0)
        if self.traits.own_head:
            states: Tensor = self.module(**inputs, logits_to_keep=rows).logits[0]
        else:
            states = self.module.base_model(**inputs).last_hidden_state[0, rows]
        return states

    def head(self, states: Tensor) -> Tensor:
        """A new tensor, which the caller may overwrite."""
        if self.traits.own_head:
            return states.clone()
        logits: Tensor = self.module.get_output_embeddings()(states)
        scale = (getattr(self._config, "logit_scale", None) or 1) / (getattr(self._config, "logits_scaling", None) or 1)
        logits = logits if scale == 1 else logits * scale
        cap: float | None = getattr(self._config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def _run_layer(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._recompute:
            return forward(*arguments, **options)
        return checkpoint(partial(forward, **options), *arguments, use_reentrant=False, preserve_rng_state=False)
