"""Loads a service's model in the background, so that the service is live long before it is ready."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

_Loaded = TypeVar("_Loaded", covariant=True)


class Loader(Generic[_Loaded]):
    def __init__(self, load: Callable[[], _Loaded]) -> None:
        self._load = load
        self.future: Future[_Loaded] = Future()

    def start(self) -> None:
        self.future.set_running_or_notify_cancel()
        # A daemon, so that a stop signal need not wait for a download.
        threading.Thread(target=self._run, name="load", daemon=True).start()

    async def get(self) -> _Loaded:
        """A request that comes early waits here."""
        return self.future.result() if self.future.done() else await asyncio.wrap_future(self.future)

    def _run(self) -> None:
        try:
            self.future.set_result(self._load())
        except Exception as error:
            self.future.set_exception(error)
