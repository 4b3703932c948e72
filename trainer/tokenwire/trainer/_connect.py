"""Opens the clients of a run."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from tokenwire.clients import InferenceClient, PolicyPool
from tokenwire.recipe import Recipe
from tokenwire.rollouts._models import Models

_OWN_PATIENCE = 5.0  # nothing restarts a server that `run` has started


@dataclass(frozen=True)
class Addresses:
    """`teachers` are those without a `base_url`, by `FrozenModelConfig.key`."""

    render: str
    policies: Sequence[str]
    teachers: Mapping[str, str] = field(default_factory=dict)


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
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(pool)
        policy = InferenceClient(urls.render, pool, renderer=recipe.renderer, api_key=api_key)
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
                    ready_timeout=teacher.wait_for_ready_timeout,
                )
            )
        yield Models(policy, teachers), pool
