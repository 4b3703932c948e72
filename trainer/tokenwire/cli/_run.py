"""`tokenwire run` and `tokenwire train`."""

import asyncio
import logging
import os
import secrets
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from tokenwire.cli._launcher import LocalService
from tokenwire.cli._machine import fit_torch
from tokenwire.cli._plans import Plan, plan_services
from tokenwire.cli._signals import run_interruptibly
from tokenwire.core import InputError
from tokenwire.core._access import resolve_key
from tokenwire.core._extras import require_extra
from tokenwire.recipe import Recipe, load_recipe

if TYPE_CHECKING:
    from tokenwire.trainer._connect import Addresses
    from tokenwire.trainer._ranks import Ranks


def run_recipe(source: str, overrides: list[str], out: Path | None, *, launch: bool, resume: bool) -> None:
    if resume and not out:
        raise InputError("--resume needs the run's folder as --out.")
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return _lead(source, overrides, out, launch, resume, None)
    if launch:
        raise InputError("Under torchrun, start the services yourself and use `tokenwire train`.")
    from tokenwire.trainer._ranks import Ranks

    ranks = Ranks()
    if ranks.rank:
        return ranks.follow()
    with closing(ranks):
        return _lead(source, overrides, out, launch, resume, ranks)


def _lead(
    source: str, overrides: list[str], out: Path | None, launch: bool, resume: bool, ranks: "Ranks | None"
) -> None:
    logging.getLogger("tokenwire").addHandler(logging.StreamHandler(sys.stdout))
    recipe, api_key = load_recipe(source, overrides), resolve_key() or secrets.token_urlsafe()
    _check_services(recipe, source, api_key, launch=launch)
    from tokenwire.models._files import fetch
    from tokenwire.trainer._connect import connect
    from tokenwire.trainer._folder import RunFolder

    sources = recipe.sources()
    plans = plan_services(recipe, replay=any(each.replays for each in sources))
    if recipe.max_off_policy_steps is None:
        recipe = recipe.model_copy(update={"max_off_policy_steps": int(plans.apart)})
    fit_torch(2 if recipe.max_off_policy_steps and not plans.apart else 1)
    with asyncio.Runner() as runner, ExitStack() as stack:
        for each in sources:
            stack.callback(lambda close: run_interruptibly(close(), runner), each.environment.close)
            run_interruptibly(each.environment.start(), runner)
        files = fetch(recipe.model, weights=True)
        for teacher in (each for each in recipe.teachers if not each.base_url):
            fetch(teacher.name, weights=True)
        folder = (
            RunFolder(out, recipe, resume=resume) if out else RunFolder.under(Path("runs"), Path(source).stem, recipe)
        )
        stack.enter_context(folder)
        if (finished := folder.finished_steps) and finished >= recipe.steps:
            return print(f"the run in {folder.path} has already ended, after {finished} steps")
        print(f"training {recipe.model} into {folder.path}", flush=True)

        def start(role: str, plans: Sequence[Plan]) -> list[LocalService]:
            names = [f"{role}-{index}" if index else role for index in range(len(plans))]
            return [
                stack.enter_context(LocalService(name, plan.arguments, folder.path / "logs", api_key, plan.environment))
                for name, plan in zip(names, plans, strict=True)
            ]

        services = [start(role, own) for role, own in zip(("render", "policy", "teacher"), plans[:3], strict=True)]
        from tokenwire.trainer._start import train  # torch loads while the services do

        urls = _wait_for(recipe, *services)

        async def connect_and_train() -> None:
            async with connect(recipe, urls, folder.run_id, api_key) as (models, pool):
                await train(recipe, sources, files, folder, models, pool, ranks)

        return run_interruptibly(connect_and_train(), runner)


def _check_services(recipe: Recipe, source: str, api_key: str, *, launch: bool) -> None:
    given = {"render.url": recipe.render.url, "policy.urls": recipe.policy.urls}
    absent = [key for key, url in given.items() if not url]
    absent += [f"the base_url of the teacher {each.name}" for each in recipe.teachers if not each.base_url]
    if absent and not launch:
        raise InputError(
            f"`train` starts no service, and {source} lacks {' and '.join(absent)}. Set them, or use `tokenwire run`."
        )
    for teacher in recipe.teachers:  # an unset variable is refused before anything loads
        teacher.api_key(api_key)
        teacher.all_headers()
    require_extra("local" if absent else "train", "A run")


def _wait_for(
    recipe: Recipe, render: list[LocalService], policies: list[LocalService], teachers: list[LocalService]
) -> "Addresses":
    from tokenwire.trainer._connect import Addresses

    own = zip((each for each in recipe.teachers if not each.base_url), teachers, strict=True)
    urls = Addresses(
        recipe.render.url or render[0].wait_ready(),
        recipe.policy.urls or [service.wait_ready() for service in policies],
        {teacher.key: service.wait_ready(teacher.wait_for_ready_timeout) for teacher, service in own},
    )
    print(f"connecting to the render service at {urls.render} and the policy at {', '.join(urls.policies)}", flush=True)
    for each in recipe.teachers:
        print(f"connecting to the teacher {each.name} at {each.base_url or urls.teachers[each.key]}", flush=True)
    return urls
