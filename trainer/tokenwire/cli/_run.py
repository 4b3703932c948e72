"""`tokenwire run` and `tokenwire train`."""

import json
import logging
import os
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

from tokenwire.cli._launcher import LocalService
from tokenwire.cli._placement import place
from tokenwire.cli._signals import run_interruptibly
from tokenwire.clients import InferenceClient, PolicyPool
from tokenwire.core import InputError
from tokenwire.core._access import resolve_key
from tokenwire.core._extras import require_extra
from tokenwire.core._renderer import dump_renderer
from tokenwire.recipe import Recipe, load_recipe
from tokenwire.services._hardware import gpus, pick_engine

_OWN_PATIENCE = 5.0  # nothing restarts a server that `run` has started


def run_recipe(source: str, overrides: list[str], out: Path | None, *, launch: bool) -> None:
    recipe = load_recipe(source, overrides)
    absent = [role for role, given in (("render", recipe.render.url), ("policy", recipe.policy.urls)) if not given]
    if absent and not launch:
        raise InputError(
            f"`train` starts no service, and {source} has no URL for {' or '.join(absent)}. "
            "Set render.url and policy.urls, or use `tokenwire run`."
        )
    api_key = resolve_key() or secrets.token_urlsafe()
    require_extra("local" if absent else "train", "A run")
    policies = [] if recipe.policy.urls else _plan_policies(recipe)
    from tokenwire.models._files import fetch
    from tokenwire.trainer._folder import RunFolder

    files = fetch(recipe.model, weights=True)
    folder = RunFolder(out, recipe) if out else RunFolder.under(Path("runs"), Path(source).stem, recipe)
    print(f"training {recipe.model} into {folder.path}", flush=True)
    logging.getLogger("tokenwire").addHandler(logging.StreamHandler(sys.stdout))
    with ExitStack() as stack:

        def start(name: str, arguments: list[str], environment: dict[str, str]) -> LocalService:
            return stack.enter_context(LocalService(name, arguments, folder.path / "logs", api_key, environment))

        render = recipe.render.url or start("render", _render_arguments(recipe), {})
        started = [start(f"policy-{index}" if index else "policy", *plan) for index, plan in enumerate(policies)]
        from tokenwire.trainer._loop import train  # torch loads while the services do

        render_url = render if isinstance(render, str) else render.wait_ready()
        urls = recipe.policy.urls or [service.wait_ready() for service in started]
        print(f"connecting to the render service at {render_url} and the policy at {', '.join(urls)}", flush=True)
        settings = recipe.policy
        pool = PolicyPool(
            urls,
            run=folder.run_id,
            api_key=api_key,
            timeout=settings.timeout,
            patience=min(settings.patience, _OWN_PATIENCE) if started else settings.patience,
            concurrency=settings.concurrency,
        )

        async def connect_and_train() -> None:
            async with pool, InferenceClient(render_url, pool, renderer=recipe.renderer, api_key=api_key) as client:
                await train(recipe, files, folder, client, pool)

        run_interruptibly(connect_and_train())


def _render_arguments(recipe: Recipe) -> list[str]:
    renderer = [] if recipe.renderer is None else [f"--renderer={json.dumps(dump_renderer(recipe.renderer))}"]
    return ["render", f"--model={recipe.model}", *renderer]


def _plan_policies(recipe: Recipe) -> list[tuple[list[str], dict[str, str]]]:
    """The arguments and the environment of each server. It also confines this process to the trainer's GPU."""
    policy = recipe.policy
    engine, why = pick_engine(policy.engine)
    if policy.vllm_flags and engine != "vllm":
        raise InputError(f"policy.vllm_flags cannot take effect: {why}.", param="policy.vllm_flags")
    print(why, flush=True)
    ours = ["policy", f"--model={recipe.model}", f"--engine={engine}", f"--dtype={policy.dtype}"]
    if not (present := gpus()):
        return [([*ours, "--", *policy.vllm_flags], {})]
    placement = place(present)
    os.environ["CUDA_VISIBLE_DEVICES"] = placement.trainer
    plans = []
    for each in placement.policies:
        share = [f"--gpu-memory-utilization={each.memory}"] if engine == "vllm" else []
        plans.append(([*ours, "--", *share, *policy.vllm_flags], {"CUDA_VISIBLE_DEVICES": each.gpu}))
    shown = ", ".join(f"{each.gpu} ({each.memory:.0%})" for each in placement.policies)
    print(f"the trainer has GPU {placement.trainer}, and the policy has GPU {shown}", flush=True)
    return plans
