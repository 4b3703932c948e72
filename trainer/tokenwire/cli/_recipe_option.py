"""`tokenwire serve ROLE --recipe`: a server that something else starts takes its settings from the trainer's recipe."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tokenwire.recipe import Recipe
    from tokenwire.recipe._recipe import PolicyConfig
    from tokenwire.rollouts import FrozenModelConfig


def _set_defaults(context: typer.Context, source: str | None) -> str | None:
    if source is not None:
        from tokenwire.recipe import load_recipe

        of_role = {"render": _render, "policy": _policy, "teacher": _teacher}[str(context.command.name)]
        context.default_map = {name: value for name, value in of_role(load_recipe(source)).items() if value}
    return source


RecipeOption = Annotated[
    str | None,
    typer.Option(
        "--recipe",
        metavar="RECIPE",
        is_eager=True,
        callback=_set_defaults,
        help="Take the model and this server's other settings from a recipe. Other options win.",
    ),
]


def _render(recipe: "Recipe") -> dict[str, Any]:
    from tokenwire.core._renderer import dump_renderer

    return {"model": recipe.model, "renderer": recipe.renderer and json.dumps(dump_renderer(recipe.renderer))}


def _policy(recipe: "Recipe") -> dict[str, Any]:
    lora = recipe.lora and recipe.lora.model_dump_json()
    sampled = [env for env in recipe.env if (env.algo or recipe.algo).rollout_model == "policy"]
    cuts = any((env.sampling.over(recipe.sampling) if env.sampling else recipe.sampling).cuts for env in sampled)
    return _engine(recipe.policy) | {"model": recipe.model, "lora": lora, "sampling_mask": cuts}


def _teacher(recipe: "Recipe") -> dict[str, Any]:
    from tokenwire.core import InputError

    names = sorted({each.name for each in recipe.teachers})
    if len(names) != 1:
        found = f"the teachers {' and '.join(names)}" if names else "no teacher"
        raise InputError(f"--recipe has {found}. Name the one to serve with --model, in place of --recipe.")
    return _engine(recipe.teachers[0]) | {"model": names[0]}


def _engine(config: "PolicyConfig | FrozenModelConfig") -> dict[str, Any]:
    return {"engine": config.engine, "dtype": config.dtype, "flags": config.vllm_flags}
