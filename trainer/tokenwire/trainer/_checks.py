"""Whether the services are the ones that the recipe needs, asked before anything is trained."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tokenwire.clients import InferenceClient, PolicyPool
from tokenwire.core import InputError
from tokenwire.core._renderer import fingerprint
from tokenwire.core._tasks import gather
from tokenwire.core._weights_api import misfits
from tokenwire.models._causal import CausalModel
from tokenwire.models._files import chat_template, tokenizer_fingerprint
from tokenwire.recipe import Recipe
from tokenwire.rollouts._collector import Source

_PROMPTS_MEASURED = 128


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


async def check_lengths(recipe: Recipe, sources: list[Source], client: InferenceClient, context: int | None) -> None:
    """On the first prompts of each environment. A later one that is too long stops the run when its turn comes."""
    for source in sources:
        splits = (source.environment.eval_tasks, source.environment.train_tasks)
        tasks = chain.from_iterable(split[:_PROMPTS_MEASURED] for split in splits)
        longest = max(map(len, await gather(client.render(task.prompt) for task in tasks)))
        if context is not None and longest + recipe.sampling.max_tokens > context:
            raise InputError(
                f"{source.name} has a prompt of {longest} tokens, and with sampling.max_tokens = "
                f"{recipe.sampling.max_tokens} that does not fit the policy's context of {context}. "
                "Lower sampling.max_tokens, or serve a longer context.",
                param="sampling.max_tokens",
            )
