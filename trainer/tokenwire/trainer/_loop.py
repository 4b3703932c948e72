"""The training loop."""

from pathlib import Path

from tokenwire.clients import InferenceClient, WeightsClient
from tokenwire.core import InputError
from tokenwire.core._renderer import family_name
from tokenwire.models._causal import CausalModel
from tokenwire.models._files import tokenizer_fingerprint
from tokenwire.recipe import Recipe
from tokenwire.rollouts._collector import Collector, Source
from tokenwire.rollouts._versions import Versions
from tokenwire.trainer._export import export
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._report import Reporter, say


async def train(recipe: Recipe, files: Path, folder: RunFolder, client: InferenceClient, policy: WeightsClient) -> None:
    """Train the model in `files` against services that are ready."""
    _settle_renderer(recipe, files, folder, client)
    model = CausalModel.load(files)
    if model.no_tree_reason:
        say(f"{recipe.model} is trained one sequence at a time, because {model.no_tree_reason}")
    versions = Versions(folder.run_id)
    rollouts = _collector(recipe, client, versions)
    learner = Learner(model, recipe)
    report = Reporter(folder, recipe.steps)

    await policy.push(model.weights(), version=versions.name(0))
    report.evaluations(await rollouts.evaluate(0))
    async for batch in rollouts.batches(recipe.steps):
        report.lap("rollout")
        update = learner.step(batch.step, batch.samples)
        report.lap("train")
        await policy.push(model.weights(), version=versions.name(batch.step))
        report.lap("push")
        report.step(batch, update)
    export(model, files, folder.path / "model")  # first, so that a failed evaluation does not lose the model
    report.evaluations(await rollouts.evaluate(recipe.steps))
    say(f"the trained model is in {folder.path / 'model'}")


def _settle_renderer(recipe: Recipe, files: Path, folder: RunFolder, client: InferenceClient) -> None:
    if client.render_info.tokenizer_fingerprint != tokenizer_fingerprint(files):
        raise InputError(
            f"The render service has the tokenizer of {client.render_info.model}, and the tokenizer.json of "
            f"{recipe.model} is another. Start it with --model {recipe.model}.",
            param="render.url",
        )
    folder.write_recipe(recipe.model_copy(update={"renderer": client.renderer}))
    if recipe.renderer is None:
        say(f"the recipe names no renderer; the render service chose {family_name(client.renderer)}")


def _collector(recipe: Recipe, client: InferenceClient, versions: Versions) -> Collector:
    sources = [Source(env.label, env.build(), (env.algo or recipe.algo).build()) for env in recipe.env]
    return Collector(
        client=client,
        versions=versions,
        sources=sources,
        batch=recipe.batch,
        sampling=recipe.sampling,
        seed=recipe.seed,
    )
