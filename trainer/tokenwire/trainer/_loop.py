"""The training loop. Long computations run in a thread, so that the pool's heartbeats go on."""

from asyncio import to_thread
from collections.abc import Sequence
from pathlib import Path

from tokenwire.clients import PolicyPool
from tokenwire.core import MismatchError
from tokenwire.core._renderer import family_name
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import Recipe
from tokenwire.rollouts._collector import Collector
from tokenwire.rollouts._lengths import check_lengths
from tokenwire.rollouts._models import Models
from tokenwire.rollouts._source import Source
from tokenwire.rollouts._versions import Versions
from tokenwire.trainer._checks import check_policy, check_render, check_replay
from tokenwire.trainer._export import export
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._readback import ReadBack
from tokenwire.trainer._report import Reporter, say


async def train(
    recipe: Recipe, sources: Sequence[Source], files: Path, folder: RunFolder, models: Models, policy: PolicyPool
) -> None:
    """Train the model in `files`. `models.policy` samples from `policy`, and the environments have been started."""
    client = models.policy
    check_render(recipe, files, client)
    folder.write_recipe(recipe.model_copy(update={"renderer": client.renderer}))
    if recipe.renderer is None:
        say(f"the recipe names no renderer; the render service chose {family_name(client.renderer)}")
    model = await to_thread(CausalModel.load, files)
    if model.no_tree_reason:
        say(f"{recipe.model} is trained one sequence at a time, because {model.no_tree_reason}")
    served = await check_policy(recipe, model, client, policy)
    await check_replay(sources, policy)
    for teacher in models.teachers.values():
        await teacher.check_vocabulary()
    for source in sources:
        await check_lengths(source, models)

    versions = Versions(folder.run_id)
    rollouts = Collector(
        models=models,
        versions=versions,
        sources=sources,
        prompts=recipe.batch.prompts,
        steps=recipe.steps,
        seed=recipe.seed,
    )
    learner = Learner(model, recipe, served.dtype)
    read_back = ReadBack(
        model, policy, served, recipe.policy.max_mismatch, replay=any(each.replays for each in sources)
    )
    proved = await read_back.prove(versions.name(0))
    say(f"a push reads back right from {proved} of {len(policy.alive)} policy servers, in {served.dtype}")
    report = Reporter(folder, recipe.steps)

    report.evaluations(await rollouts.evaluate(0))
    report.comparisons(await rollouts.compare())
    async for batch in rollouts.batches():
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
