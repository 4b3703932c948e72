"""The command lines of the servers that `run` starts."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from tokenwire.cli._placement import Place, place
from tokenwire.core import InputError
from tokenwire.core._renderer import dump_renderer
from tokenwire.recipe import Recipe
from tokenwire.recipe._recipe import PolicyConfig
from tokenwire.rollouts import FrozenModelConfig
from tokenwire.services._hardware import gpus, pick_engine


class Plan(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def plan_render(recipe: Recipe) -> Plan:
    renderer = [] if recipe.renderer is None else [f"--renderer={json.dumps(dump_renderer(recipe.renderer))}"]
    return Plan(["render", f"--model={recipe.model}", *renderer], {})


def plan_models(
    recipe: Recipe, teachers: Sequence[FrozenModelConfig], *, replay: bool
) -> tuple[list[Plan], list[Plan]]:
    """Those of the policy's replicas, and one for each teacher. It also confines this process to the trainer's GPU."""
    own_policy = not recipe.policy.urls
    policy_places: Sequence[Place | None] = [None] * own_policy
    teacher_places: Sequence[Place | None] = [None] * len(teachers)
    if (own_policy or teachers) and (present := gpus()):
        placement = place(present, len(teachers))
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.trainer
        print(f"the trainer has GPU {placement.trainer}", flush=True)
        policy_places, teacher_places = placement.policies if own_policy else [], placement.teachers
    mask = ["--sampling-mask"] if replay else []
    return (
        [_plan("policy", recipe.model, recipe.policy, where, mask) for where in policy_places],
        [_plan("teacher", each.name, each, where, []) for each, where in zip(teachers, teacher_places, strict=True)],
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
