"""Checks the services, loads the model or a checkpoint, and proves a push: all that comes before the first step."""

from asyncio import to_thread
from collections.abc import Sequence
from pathlib import Path

from tokenwire.clients import PolicyPool
from tokenwire.core import InputError
from tokenwire.core._logs import say
from tokenwire.core._renderer import family_name
from tokenwire.core._request_id import requests_of
from tokenwire.models._causal import CausalModel
from tokenwire.recipe import Recipe
from tokenwire.rollouts._collector import Collector
from tokenwire.rollouts._lengths import check_lengths
from tokenwire.rollouts._models import Models
from tokenwire.rollouts._source import Source
from tokenwire.rollouts._versions import Versions
from tokenwire.trainer._checkpoints import Checkpoints
from tokenwire.trainer._checks import check_policy, check_render, check_replay, served_by
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._learner import Learner
from tokenwire.trainer._loop import Loop
from tokenwire.trainer._monitor import Monitor, monitoring
from tokenwire.trainer._ranks import Ranks
from tokenwire.trainer._readback import ReadBack
from tokenwire.trainer._report import Reporter


async def train(
    recipe: Recipe,
    sources: Sequence[Source],
    files: Path,
    folder: RunFolder,
    models: Models,
    policy: PolicyPool,
    ranks: Ranks | None = None,
) -> None:
    """Train the model in `files`. `models.policy` samples from `policy`, and the environments have been started."""
    with requests_of(folder.run_id):
        async with monitoring(recipe, folder, policy) as monitor:
            loop = await _prepare(recipe, sources, files, folder, models, policy, ranks, monitor)
            await loop.run()


async def _prepare(
    recipe: Recipe,
    sources: Sequence[Source],
    files: Path,
    folder: RunFolder,
    models: Models,
    policy: PolicyPool,
    ranks: Ranks | None,
    monitor: Monitor,
) -> Loop:
    client = models.policy
    check_render(recipe, files, client)
    if recipe.renderer is None:
        say(f"the recipe names no renderer; the render service chose {family_name(client.renderer)}")
    recipe = recipe.model_copy(update={"renderer": client.renderer})
    folder.check_recipe(recipe)
    rollouts = Collector(
        models=models,
        versions=Versions(folder.run_id),
        sources=sources,
        prompts=recipe.batch.prompts,
        steps=recipe.steps,
        seed=recipe.seed,
        lookahead=recipe.max_off_policy_steps or 0,
        refills=recipe.batch.refills,
    )
    checkpoints = Checkpoints(folder)
    saved = await to_thread(checkpoints.latest)
    step = saved.step if saved else 0
    if step < (folder.finished_steps or 0):
        raise InputError(f"The run has ended after {folder.finished_steps} steps, and has no checkpoint of the last.")
    if saved:
        rollouts.check_state(saved.rollouts)
        if saved.step > recipe.steps:
            raise InputError(
                f"steps is {recipe.steps}, but the run's checkpoint is at step {saved.step}.", param="steps"
            )

    served = await served_by(recipe, policy)
    await check_replay(sources, policy)
    learner = await to_thread(lambda: Learner.start(CausalModel.load(files, on_host=True), recipe, served.dtype, ranks))
    for note in learner.notes:
        say(f"the trainer is slower on {recipe.model}: {note}")
    await check_policy(recipe, learner.weights().specs, policy)
    for each in (client, *models.teachers.values()):
        await each.check_vocabulary()
    for source in sources:
        await check_lengths(source, models)

    if saved:
        await to_thread(learner.load, checkpoints.path(saved.step), saved.updates)
        say(f"resuming after step {saved.step}")
    elif folder.log_sizes():
        say("the run has no checkpoint, so it starts again")
    read_back = ReadBack(
        learner, policy, served, recipe.policy.max_mismatch, replay=any(each.replays for each in sources)
    )
    proved = await read_back.prove(rollouts.versions.name(step))
    say(f"a push reads back right from {proved} of {len(policy.alive)} policy servers, in {served.dtype}")

    folder.mark_finished(None)
    folder.write_recipe(recipe)
    folder.trim_logs(saved.logs if saved else {})
    await monitor.begin(step, sources)
    return Loop(
        recipe=recipe,
        files=files,
        folder=folder,
        rollouts=rollouts,
        learner=learner,
        policy=policy,
        read_back=read_back,
        report=Reporter(folder, recipe.steps, monitor),
        step=step,
        state=saved.rollouts if saved else None,
    )
