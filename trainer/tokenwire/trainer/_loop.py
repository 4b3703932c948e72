"""The training loop. Long computations run in a thread, so that the pool's heartbeats go on."""

from asyncio import to_thread
from pathlib import Path

from tokenwire.clients import InferenceClient, PolicyPool
from tokenwire.core import MismatchError
from tokenwire.core._renderer import family_name
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import Recipe
from tokenwire.rollouts._collector import Collector, Source
from tokenwire.rollouts._versions import Versions
from tokenwire.trainer._checks import check_lengths, check_policy, check_render
from tokenwire.trainer._export import export
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._readback import ReadBack
from tokenwire.trainer._report import Reporter, say


async def train(recipe: Recipe, files: Path, folder: RunFolder, client: InferenceClient, policy: PolicyPool) -> None:
    """Train the model in `files`. `client` samples from `policy`."""
    check_render(recipe, files, client)
    folder.write_recipe(recipe.model_copy(update={"renderer": client.renderer}))
    if recipe.renderer is None:
        say(f"the recipe names no renderer; the render service chose {family_name(client.renderer)}")
    model = await to_thread(CausalModel.load, files)
    if model.no_tree_reason:
        say(f"{recipe.model} is trained one sequence at a time, because {model.no_tree_reason}")
    sources = [Source(env.label, env.build(), (env.algo or recipe.algo).build()) for env in recipe.env]
    served = await check_policy(recipe, model, client, policy)
    await check_lengths(recipe, sources, client, served.context)

    versions = Versions(folder.run_id)
    rollouts = Collector(
        client=client,
        versions=versions,
        sources=sources,
        batch=recipe.batch,
        sampling=recipe.sampling,
        seed=recipe.seed,
    )
    learner = Learner(model, recipe, served.dtype)
    read_back = ReadBack(model, policy, served, recipe.policy.max_mismatch)
    proved = await read_back.prove(versions.name(0))
    say(f"a push reads back right from {proved} of {len(policy.alive)} policy servers, in {served.dtype}")
    report = Reporter(folder, recipe.steps)

    report.evaluations(await rollouts.evaluate(0))
    async for batch in rollouts.batches(recipe.steps):
        report.lap("rollout")
        try:
            update = await to_thread(learner.step, batch.step, batch.samples)
        except MismatchError as error:
            await _explain(error, read_back, versions.name(batch.step - 1))
            raise
        report.lap("train")
        pushes = await policy.publish(model.weights(served.dtype), version=versions.name(batch.step))
        report.lap("push")
        report.step(batch, update, pushes)
    # First, so that a failed evaluation does not lose the model.
    await to_thread(export, model, files, folder.path / "model")
    report.evaluations(await rollouts.evaluate(recipe.steps))
    say(f"the trained model is in {folder.path / 'model'}")


async def _explain(error: MismatchError, read_back: ReadBack, version: str) -> None:
    try:
        await read_back.prove(version)
    except MismatchError as cause:
        error.add_note(str(cause))
    else:
        error.add_note("A push still reads back right. If this is rounding, as in 16 bits, raise policy.max_mismatch.")
