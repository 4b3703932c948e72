"""Opens the clients of a run."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from tokenwire.clients import InferenceClient, PolicyPool
from tokenwire.clients._addresses import addresses
from tokenwire.clients._replica import Replica
from tokenwire.core._tasks import gather
from tokenwire.recipe import Recipe
from tokenwire.rollouts._models import Models

_OWN_PATIENCE = 5.0  # nothing restarts a server that `run` has started
_RENDER_PATIENCE = 600.0


@dataclass(frozen=True)
class Addresses:
    """`teachers` are those without a `base_url`, by `FrozenModelConfig.key`."""

    render: str
    policies: Sequence[str]
    teachers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Visited:
    """Policy servers that are only looked at."""

    alive: list[Replica]
    patience: float

    async def wait_ready(self) -> None:
        await gather(replica.model.wait_ready(self.patience) for replica in self.alive)


@asynccontextmanager
async def connect(recipe: Recipe, urls: Addresses, run: str, api_key: str) -> AsyncIterator[tuple[Models, PolicyPool]]:
    settings = recipe.policy
    pool = PolicyPool(
        urls.policies,
        run=run,
        api_key=api_key,
        timeout=settings.timeout,
        patience=settings.patience if settings.urls else min(settings.patience, _OWN_PATIENCE),
        concurrency=settings.concurrency,
    )
    async with pool, _models(recipe, urls, pool, api_key) as models:
        yield models, pool


@asynccontextmanager
async def visit(
    recipe: Recipe, urls: Addresses, api_key: str, patience: float
) -> AsyncIterator[tuple[Models, Visited]]:
    """`connect` for one who only reads: it claims no server, and samples from the first, whatever weights that has."""
    settings, patience = recipe.policy, max(patience, 1)
    options: dict[str, Any] = {"api_key": api_key, "timeout": settings.timeout, "concurrency": settings.concurrency}
    async with AsyncExitStack() as stack:
        found = [(url, name) for name in urls.policies for url in await addresses(name) or [name]]
        replicas = [await stack.enter_async_context(aclosing(Replica(url, name, **options))) for url, name in found]
        await (servers := Visited(replicas, patience)).wait_ready()
        yield await stack.enter_async_context(_models(recipe, urls, urls.policies[0], api_key, patience)), servers


@asynccontextmanager
async def _models(
    recipe: Recipe, urls: Addresses, server: PolicyPool | str, api_key: str, patience: float | None = None
) -> AsyncIterator[Models]:
    settings = recipe.policy
    async with AsyncExitStack() as stack:
        policy = InferenceClient(
            urls.render,
            server,
            renderer=recipe.renderer,
            api_key=api_key,
            timeout=_RENDER_PATIENCE if isinstance(server, PolicyPool) else settings.timeout,  # a pool has its own
            concurrency=settings.concurrency,
            ready_timeout=patience or _RENDER_PATIENCE,
        )
        await stack.enter_async_context(policy)
        teachers = {}
        for teacher in recipe.teachers:
            url = teacher.base_url or urls.teachers[teacher.key]
            teachers[teacher.key] = await stack.enter_async_context(
                InferenceClient(
                    urls.render,
                    teacher.client(url, api_key, timeout=settings.timeout, concurrency=settings.concurrency),
                    renderer=policy.renderer,  # so that a teacher is fed exactly the ids that the policy is
                    api_key=api_key,
                    ready_timeout=patience or teacher.wait_for_ready_timeout,
                )
            )
        yield Models(policy, teachers)
