"""Whether the services are the ones that the recipe needs, asked before anything is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenwire.clients import InferenceClient, PolicyPool
from tokenwire.core import InputError
from tokenwire.core._renderer import fingerprint
from tokenwire.core._weights_api import misfits
from tokenwire.models._causal import CausalModel
from tokenwire.models._files import chat_template, tokenizer_fingerprint
from tokenwire.recipe import Recipe
from tokenwire.rollouts._source import Source


@dataclass(frozen=True)
class Served:
    dtype: str
    context: int | None


def check_render(recipe: Recipe, files: Path, client: InferenceClient) -> None:
    info, tokenizer = client.render_info, tokenizer_fingerprint(files)
    if info.fingerprint != fingerprint(tokenizer, chat_template(files), client.renderer):
        part = "tokenizer" if info.tokenizer_fingerprint != tokenizer else "chat template"
        raise InputError(
            f"The render service has the {part} of {info.model}, and that of {recipe.model} is another. "
            f"Start it with --model {recipe.model}.",
            param="render.url",
        )


async def check_policy(recipe: Recipe, model: CausalModel, client: InferenceClient, pool: PolicyPool) -> Served:
    """A model's name proves nothing, since it may be a folder's. So this goes by tensors and by vocabulary."""
    await pool.wait_ready()
    dtypes, contexts = {}, []
    for replica in pool.alive:
        card, tensors = await replica.model.card(), (await replica.weights.info()).tensors
        dtypes[replica.url] = dtype = next(iter(tensors.values())).dtype
        if problems := misfits(model.weights(dtype).specs, tensors):
            raise InputError(
                f"The policy server at {replica.url} has {card.id}, which the weights of {recipe.model} do not fit: "
                f"{problems}. Start it with --model {recipe.model}.",
                param="policy.urls",
            )
        contexts += [card.max_model_len] if card.max_model_len else []
    if len(set(dtypes.values())) > 1:
        listing = ", ".join(f"{url} has {dtype}" for url, dtype in dtypes.items())
        raise InputError(f"The policy servers must have one dtype, but {listing}.", param="policy.urls")
    await client.check_vocabulary()
    return Served(dtype, min(contexts, default=None))


async def check_replay(sources: Sequence[Source], pool: PolicyPool) -> None:
    for source in (each for each in sources if each.replays):
        params = source.params.model_copy(update={"max_tokens": 1})
        for replica in pool.alive:
            (sample,) = await replica.model.sample([0], params, None)
            if sample.sampling_mask is None:
                raise InputError(
                    f"{source.name} samples with top_p or top_k, but the policy server at {replica.url} does not "
                    "return the tokens that it kept, so the gradient would be biased. Start it with --sampling-mask, "
                    "which vLLM has only on a GPU, or leave out sampling.top_p and sampling.top_k.",
                    param="sampling.top_p",
                )
