"""One policy server, as a pool keeps track of it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import httpx

from tokenwire.clients._model import ModelClient
from tokenwire.clients._weights import Push, WeightsClient
from tokenwire.core import ServiceError
from tokenwire.core._weights_api import ServerState

_Result = TypeVar("_Result")

HEARTBEAT_DEADLINE = 20.0


class Replica:
    """`state` is its last heartbeat's, and None while it is left out. `version` is what it was shown to serve."""

    def __init__(self, url: str, name: str, *, api_key: str | None, timeout: float, concurrency: int) -> None:
        """`name` is the URL that `url` was found behind."""
        self.url = url
        host = {"Host": httpx.URL(name).netloc.decode()}
        self.model = ModelClient(url, api_key=api_key, timeout=timeout, concurrency=concurrency, headers=host)
        self.weights = WeightsClient(url, api_key=api_key, timeout=timeout, headers=host)
        # A new connection each time, so that a load balancer shows itself by the servers that answer.
        fresh = host | {"Connection": "close"}
        self.heart = WeightsClient(url, api_key=api_key, timeout=min(timeout, HEARTBEAT_DEADLINE), headers=fresh)
        self.state: ServerState | None = None
        self.version: str | None = None
        self.error: ServiceError | None = None
        self.load = 0
        self.pushing: asyncio.Task[Push | None] | None = None
        self._work: set[asyncio.Task[Any]] = set()

    @property
    def loading(self) -> bool:
        return self.error is not None and self.error.status == 425

    async def guard(self, call: Coroutine[Any, Any, _Result]) -> _Result:
        """Runs a call that fails as soon as the replica is lost, and not at the call's own deadline."""
        task = asyncio.create_task(call)
        self._work.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._work.discard(task)
            task.cancel()
        if task.cancelled():
            raise self.error or ServiceError(f"The policy server at {self.url} was lost.")
        return task.result()

    def lose(self, error: ServiceError) -> None:
        self.state, self.version, self.error = None, None, error
        for task in self._work:
            task.cancel()

    async def aclose(self) -> None:
        for client in (self.model, self.weights, self.heart):
            await client.aclose()
