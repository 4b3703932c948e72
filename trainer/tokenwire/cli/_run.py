"""`tokenwire run` and `tokenwire train`."""

import asyncio
import logging
import secrets
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from tokenwire.cli._launcher import LocalService
from tokenwire.cli._plans import Plan, plan_models, plan_render
from tokenwire.cli._signals import run_interruptibly
from tokenwire.core import InputError
from tokenwire.core._access import resolve_key
from tokenwire.core._extras import require_extra
from tokenwire.recipe import Recipe, load_recipe
from tokenwire.rollouts._source import Source


def run_recipe(source: str, overrides: list[str], out: Path | None, *, launch: bool) -> None:
    logging.getLogger("tokenwire").addHandler(logging.StreamHandler(sys.stdout))
    recipe = load_recipe(source, overrides)
    given = {"render.url": recipe.render.url, "policy.urls": recipe.policy.urls}
    absent = [key for key, url in given.items() if not url]
    absent += [f"the base_url of the teacher {each.name}" for each in recipe.teachers if not each.base_url]
    if absent and not launch:
        raise InputError(
            f"`train` starts no service, and {source} lacks {' and '.join(absent)}. Set them, or use `tokenwire run`."
        )
    api_key = resolve_key() or secrets.token_urlsafe()
    for teacher in recipe.teachers:  # an unset variable is refused before anything loads
        teacher.api_key(api_key)
        teacher.all_headers()
    require_extra("local" if absent else "train", "A run")
    sources = recipe.sources()
    with asyncio.Runner() as runner, ExitStack() as stack:
        for each in sources:
            stack.callback(lambda close: run_interruptibly(close(), runner), each.environment.close)
            run_interruptibly(each.environment.start(), runner)
        _launch_and_train(recipe, sources, out, Path(source).stem, api_key, runner)


def _launch_and_train(
    recipe: Recipe, sources: Sequence[Source], out: Path | None, name: str, api_key: str, runner: asyncio.Runner
) -> None:
    from tokenwire.models._files import fetch
    from tokenwire.trainer._connect import Addresses, connect
    from tokenwire.trainer._folder import RunFolder

    own_teachers = [teacher for teacher in recipe.teachers if not teacher.base_url]
    policy_plans, teacher_plans = plan_models(recipe, own_teachers, replay=any(each.replays for each in sources))
    files = fetch(recipe.model, weights=True)
    for teacher in own_teachers:
        fetch(teacher.name, weights=True)
    folder = RunFolder(out, recipe) if out else RunFolder.under(Path("runs"), name, recipe)
    print(f"training {recipe.model} into {folder.path}", flush=True)
    with ExitStack() as stack:

        def start(role: str, plans: Sequence[Plan]) -> list[LocalService]:
            names = [f"{role}-{index}" if index else role for index in range(len(plans))]
            return [
                stack.enter_context(LocalService(name, plan.arguments, folder.path / "logs", api_key, plan.environment))
                for name, plan in zip(names, plans, strict=True)
            ]

        render = start("render", [] if recipe.render.url else [plan_render(recipe)])
        policies, teachers = start("policy", policy_plans), start("teacher", teacher_plans)
        from tokenwire.trainer._loop import train  # torch loads while the services do

        urls = Addresses(
            recipe.render.url or render[0].wait_ready(),
            recipe.policy.urls or [service.wait_ready() for service in policies],
            {
                each.key: service.wait_ready(each.wait_for_ready_timeout)
                for each, service in zip(own_teachers, teachers, strict=True)
            },
        )
        print(
            f"connecting to the render service at {urls.render} and the policy at {', '.join(urls.policies)}",
            flush=True,
        )
        for teacher in recipe.teachers:
            print(
                f"connecting to the teacher {teacher.name} at {teacher.base_url or urls.teachers[teacher.key]}",
                flush=True,
            )

        async def connect_and_train() -> None:
            async with connect(recipe, urls, folder.run_id, api_key) as (models, pool):
                await train(recipe, sources, files, folder, models, pool)

        run_interruptibly(connect_and_train(), runner)
