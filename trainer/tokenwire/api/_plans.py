"""The servers that are started for a recipe: what they need, and their command lines."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tokenwire.api._placement import Place, alone, place
from tokenwire.core import InputError
from tokenwire.core._access import is_loopback
from tokenwire.core._extras import require_extra
from tokenwire.core._logs import say
from tokenwire.core._renderer import dump_renderer
from tokenwire.recipe import Recipe
from tokenwire.rollouts._served import ServedConfig
from tokenwire.services._hardware import gpus, pick_engine


class Plan(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


class Plans(NamedTuple):
    """`apart` says that the trainer has a GPU which the policy does not use, so that both can work at once."""

    render: list[Plan]
    policies: list[Plan]
    teachers: list[Plan]
    apart: bool


def require_services(recipe: Recipe, part: str) -> None:
    """Refuses an unset variable or a missing extra before anything loads."""
    for teacher in recipe.teachers:
        teacher.api_key("")
        teacher.all_headers()
    require_extra("local" if recipe.absent_urls else "train", part)


def fetch_weights(recipe: Recipe, *, training: bool = True) -> Path:
    """Those that the trainer and the started servers load. Returns the folder of the recipe's model."""
    from tokenwire.models._files import fetch

    files = fetch(recipe.model, weights=training or not recipe.policy.urls)
    for teacher in (each for each in recipe.teachers if not each.base_url):
        fetch(teacher.name, weights=True)
    return files


def plan_services(recipe: Recipe, *, replay: bool, training: bool = True) -> Plans:
    """For those without a URL. If one needs a GPU, it also confines a process that is `training` to the trainer's."""
    urls, teachers, present = recipe.policy.urls, [each for each in recipe.teachers if not each.base_url], gpus()
    policy_places: Sequence[Place | None] = [] if urls else [None]
    teacher_places: Sequence[Place | None] = [None] * len(teachers)
    if present and not (training or urls):
        policy_places = [alone(present[0])]
    elif present and (teachers or not urls):
        placement = place(present, len(teachers))
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.trainer
        say(f"the trainer has GPU {placement.trainer}")
        policy_places, teacher_places = [] if urls else placement.policies, placement.teachers
    renderer = [] if recipe.renderer is None else [f"--renderer={json.dumps(dump_renderer(recipe.renderer))}"]
    more = (["--sampling-mask"] if replay else []) + (
        [f"--lora={recipe.lora.model_dump_json()}"] if recipe.lora else []
    )
    remote = bool(urls) and not any(is_loopback(urlsplit(url).hostname or "") for url in urls)
    return Plans(
        [] if recipe.render.url else [Plan(["render", f"--model={recipe.model}", *renderer], {})],
        [_plan("policy", recipe.model, recipe.policy, where, more) for where in policy_places],
        [_plan("teacher", each.name, each, where, []) for each, where in zip(teachers, teacher_places, strict=True)],
        apart=len(present) > 1 or (bool(present) and remote),
    )


def _plan(role: str, model: str, config: ServedConfig, where: Place | None, more: list[str]) -> Plan:
    engine, why = pick_engine(config.engine)
    if config.vllm_flags and engine != "vllm":
        raise InputError(f"{role}.vllm_flags cannot take effect: {why}.", param=f"{role}.vllm_flags")
    say(f"{role} {model}: {why}" + (f"; it has {where.memory:.0%} of GPU {where.gpu}" if where else ""))
    share = [f"--gpu-memory-utilization={where.memory}"] if where and engine == "vllm" else []
    ours = [role, f"--model={model}", f"--engine={engine}", f"--dtype={config.dtype}", *more]
    return Plan([*ours, "--", *share, *config.vllm_flags], {"CUDA_VISIBLE_DEVICES": where.gpu} if where else {})
