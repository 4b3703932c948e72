"""`tokenwire run` and `tokenwire train`."""

import json
import secrets
from contextlib import ExitStack
from pathlib import Path

from tokenwire.cli._launcher import LocalService
from tokenwire.cli._signals import run_interruptibly
from tokenwire.clients import InferenceClient, WeightsClient
from tokenwire.core import InputError
from tokenwire.core._access import resolve_key
from tokenwire.core._extras import require_extra
from tokenwire.core._renderer import dump_renderer
from tokenwire.recipe import Recipe, load_recipe


def run_recipe(source: str, overrides: list[str], out: Path | None, *, launch: bool) -> None:
    recipe = load_recipe(source, overrides)
    urls = {"render": recipe.render.url, "policy": next(iter(recipe.policy.urls), None)}
    absent = [role for role, url in urls.items() if url is None]
    if absent and not launch:
        raise InputError(
            f"`train` starts no service, and {source} has no URL for {' or '.join(absent)}. "
            "Set render.url and policy.urls, or use `tokenwire run`."
        )
    api_key = resolve_key() or secrets.token_urlsafe()
    require_extra("local" if absent else "train", "A run")
    from tokenwire.models._files import fetch
    from tokenwire.trainer._folder import RunFolder

    files = fetch(recipe.model, weights=True)
    folder = RunFolder(out, recipe) if out else RunFolder.under(Path("runs"), Path(source).stem, recipe)
    print(f"training {recipe.model} into {folder.path}", flush=True)
    with ExitStack() as stack:
        started = {
            role: stack.enter_context(LocalService(role, _arguments(role, recipe), folder.path / "logs", api_key))
            for role in absent
        }
        from tokenwire.trainer._loop import train  # torch loads while the services do

        render_url, policy_url = (url or started[role].wait_ready() for role, url in urls.items())
        print(f"connecting to the render service at {render_url} and the policy server at {policy_url}", flush=True)

        async def connect_and_train() -> None:
            async with (
                InferenceClient(render_url, policy_url, renderer=recipe.renderer, api_key=api_key) as client,
                WeightsClient(policy_url, api_key=api_key) as policy,
            ):
                await train(recipe, files, folder, client, policy)

        run_interruptibly(connect_and_train())


def _arguments(role: str, recipe: Recipe) -> list[str]:
    arguments = [f"--model={recipe.model}"]
    if role == "policy":
        arguments.append(f"--engine={recipe.policy.engine}")
    elif recipe.renderer is not None:
        arguments.append(f"--renderer={json.dumps(dump_renderer(recipe.renderer))}")
    return arguments
