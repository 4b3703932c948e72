"""`run` and `train`."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from tokenwire.api._plans import fetch_weights, plan_services, require_services
from tokenwire.api._report import report_at_end
from tokenwire.api._session import Session
from tokenwire.core import InputError
from tokenwire.core._logs import say
from tokenwire.recipe import load_recipe
from tokenwire.recipe._reader import Overrides, RecipeSource, name_of
from tokenwire.services._machine import fit_torch

if TYPE_CHECKING:
    from tokenwire.trainer._ranks import Ranks


def run(
    recipe: RecipeSource, overrides: Overrides = (), *, out: str | Path | None = None, resume: bool = False
) -> Path:
    """Starts the services that have no URL, trains, and stops them. Returns the run's folder.

    `out` must be new or empty, unless the run in it is resumed. The default is a new folder under runs/.
    """
    if _under_torchrun():
        raise InputError("Under torchrun, start the services yourself and use `tokenwire train`.")
    return _lead(recipe, overrides, _folder(out, resume), launch=True, resume=resume)


def train(
    recipe: RecipeSource, overrides: Overrides = (), *, out: str | Path | None = None, resume: bool = False
) -> Path | None:
    """`run` against the recipe's URLs, with no service started. Under torchrun, only rank 0 gets the folder."""
    out = _folder(out, resume)
    if not _under_torchrun():
        return _lead(recipe, overrides, out, launch=False, resume=resume)
    from tokenwire.trainer._ranks import Ranks

    ranks = Ranks()
    if ranks.rank:
        ranks.follow()
        return None
    with closing(ranks):
        return _lead(recipe, overrides, out, launch=False, resume=resume, ranks=ranks)


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def _folder(out: str | Path | None, resume: bool) -> Path | None:
    if resume and not out:
        raise InputError("--resume needs the run's folder as --out.")
    return Path(out) if out else None


def _lead(
    source: RecipeSource,
    overrides: Overrides,
    out: Path | None,
    *,
    launch: bool,
    resume: bool,
    ranks: "Ranks | None" = None,
) -> Path:
    with Session() as session:
        recipe, name = load_recipe(source, overrides), name_of(source)
        if not launch and (absent := " and ".join(recipe.absent_urls)):
            raise InputError(f"`train` starts no service, and {name} lacks {absent}. Set them, or use `tokenwire run`.")
        require_services(recipe, "A run")
        from tokenwire.trainer._connect import connect
        from tokenwire.trainer._folder import RunFolder

        sources = recipe.sources()
        with session.setting_variables():
            plans = plan_services(recipe)
            fit_torch(2 if plans.max_off_policy_steps and not plans.apart else 1)
        recipe = recipe.model_copy(update={"max_off_policy_steps": plans.max_off_policy_steps})
        for each in sources:
            session.open(each)
        files = fetch_weights(recipe)
        folder = session.enter_context(
            RunFolder(out, recipe, resume=resume) if out else RunFolder.under(Path("runs"), Path(name).stem, recipe)
        )
        if (finished := folder.finished_steps) and finished >= recipe.steps:
            say(f"the run in {folder.path} has already ended, after {finished} steps")
            return folder.path
        say(f"training {recipe.model} into {folder.path}")
        session.callback(report_at_end, folder.path)
        session.start(plans, folder.path / "logs")
        from tokenwire.trainer import _start  # torch loads while the services do

        urls = session.addresses(recipe)

        async def connect_and_train() -> None:
            async with connect(recipe, urls, folder.run_id, session.api_key) as (models, pool):
                await _start.train(recipe, sources, files, folder, models, pool, ranks)

        session.wait(connect_and_train())
    return folder.path
