"""One HTTP service as its callers see it: every wait has a deadline, and every error names the peer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tokenwire.core import InputError, ServiceError, ServiceTimeoutError
from tokenwire.core._access import check_url, is_loopback, resolve_key
from tokenwire.core._validation import explain

_Reply = TypeVar("_Reply", bound=BaseModel)

_CONNECT_SECONDS = 10.0
_RETRY_DELAYS = (0.1, 0.5, 2.0)
_RETRY_STATUSES = (429, 502, 503, 504)


class Peer:
    """Has its own connections. Calls are retried, so every route that it is used for must be safe to repeat."""

    def __init__(
        self,
        role: str,
        url: str,
        *,
        connections: int,
        api_key: str | None,
        timeout: float,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        self.name = f"{role} at {check_url(url)}"
        self._timeout = timeout
        # Callers queue here and not in httpx's pool, whose cost per call grows with its queue and its size.
        self._slots = asyncio.Semaphore(connections)
        key = resolve_key(api_key)
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=connections, max_keepalive_connections=connections),
            transport=transport,
            trust_env=not is_loopback(httpx.URL(url).host),  # a proxy cannot reach this machine's loopback
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(
        self,
        method: str,
        path: str,
        reply: type[_Reply],
        json: dict[str, Any] | None = None,
        stream: Callable[[], AsyncIterator[bytes]] | None = None,
    ) -> _Reply:
        """One request, with its retries inside the deadline. `stream` makes the body anew for each try."""

        def request() -> httpx.Request:
            try:
                return self._http.build_request(method, path, json=json, content=stream() if stream else None)
            except (TypeError, ValueError) as error:
                raise InputError(f"The request for {path} cannot be written as JSON: {error}") from None

        action = f"{method} {path}"
        try:
            async with self._slots, asyncio.timeout(self._timeout):
                response = await self._send(request)
        except TimeoutError:
            raise ServiceTimeoutError(f"The {self.name} did not answer {action} in {self._timeout:g} s.") from None
        except httpx.RequestError as error:
            raise ServiceError(f"The {self.name} could not be reached for {action}: {error!r}") from None
        if not response.is_success:
            message = f"The {self.name} answered {action} with {response.status_code}: {_reason(response)}"
            raise ServiceError(message, status=response.status_code)
        try:
            return reply.model_validate_json(response.content)
        except ValidationError as error:
            raise self.nonsense(f"to {action} has the wrong shape: {explain(error.errors())}") from None

    async def wait_ready(self, timeout: float) -> None:
        """Return once the service has loaded. vLLM has no /ready, and answers only when it has loaded."""
        state = "no answer"
        try:
            async with asyncio.timeout(timeout):
                while True:
                    try:
                        response = await self._http.get("/ready")
                        if response.status_code < 500:
                            return
                        state = f"{response.status_code}: {_reason(response)}"
                        if response.status_code not in _RETRY_STATUSES:
                            raise ServiceError(f"The {self.name} cannot serve ({state})", status=response.status_code)
                    except httpx.RequestError as error:
                        state = repr(error)
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise ServiceTimeoutError(f"The {self.name} was not ready in {timeout:g} s (last: {state}).") from None

    def nonsense(self, problem: str) -> ServiceError:
        return ServiceError(f"The reply of the {self.name} {problem}")

    async def _send(self, request: Callable[[], httpx.Request]) -> httpx.Response:
        for delay in _RETRY_DELAYS:
            try:
                response = await self._http.send(request())
                if response.status_code not in _RETRY_STATUSES:
                    return response
            except httpx.TransportError:
                pass  # if it lasts, the final try raises it
            await asyncio.sleep(delay)
        return await self._http.send(request())


def _reason(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:300]
