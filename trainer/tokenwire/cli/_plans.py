"""The command lines of the servers that `run` starts."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from tokenwire.cli._placement import Place, place
from tokenwire.core import InputError
from tokenwire.core._access import is_loopback
from tokenwire.core._renderer import dump_renderer
from tokenwire.recipe import Recipe
from tokenwire.recipe._recipe import PolicyConfig
from tokenwire.rollouts import FrozenModelConfig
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


def plan_services(recipe: Recipe, *, replay: bool) -> Plans:
    """For those without a URL. If one needs a GPU, it also confines this process to the trainer's."""
    urls, teachers, present = recipe.policy.urls, [each for each in recipe.teachers if not each.base_url], gpus()
    policy_places: Sequence[Place | None] = [] if urls else [None]
    teacher_places: Sequence[Place | None] = [None] * len(teachers)
    if present and (teachers or not urls):
        placement = place(present, len(teachers))
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.trainer
        print(f"the trainer has GPU {placement.trainer}", flush=True)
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


def _plan(
    role: str, model: str, config: PolicyConfig | FrozenModelConfig, where: Place | None, more: list[str]
) -> Plan:
    engine, why = pick_engine(config.engine)
    if config.vllm_flags and engine != "vllm":
        raise InputError(f"{role}.vllm_flags cannot take effect: {why}.", param=f"{role}.vllm_flags")
    print(f"{role} {model}: {why}" + (f"; it has {where.memory:.0%} of GPU {where.gpu}" if where else ""), flush=True)
    share = [f"--gpu-memory-utilization={where.memory}"] if where and engine == "vllm" else []
    ours = [role, f"--model={model}", f"--engine={engine}", f"--dtype={config.dtype}", *more]
    return Plan([*ours, "--", *share, *config.vllm_flags], {"CUDA_VISIBLE_DEVICES": where.gpu} if where else {})
