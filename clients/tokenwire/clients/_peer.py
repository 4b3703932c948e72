"""One HTTP service as its callers see it: every wait has a deadline, and every error names the peer."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tokenwire.clients._connections import Connections
from tokenwire.core import InputError, ServiceError, ServiceTimeoutError
from tokenwire.core._access import check_url, is_loopback, resolve_key
from tokenwire.core._request_id import REQUEST_ID_HEADER, request_id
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
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.name = f"{role} at {check_url(url)}"
        self._timeout = timeout
        key = resolve_key(api_key)
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | dict(headers or {})

        def connect(limits: httpx.Limits) -> httpx.AsyncClient:
            return httpx.AsyncClient(
                base_url=url,
                headers=headers,
                timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
                limits=limits,
                transport=transport,
                verify=_tls(),
                trust_env=not is_loopback(httpx.URL(url).host),  # a proxy cannot reach this machine's loopback
            )

        self._connections = Connections(connections, connect)

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def call(
        self,
        method: str,
        path: str,
        reply: type[_Reply],
        json: dict[str, Any] | None = None,
        stream: Callable[[], AsyncIterator[bytes]] | None = None,
        size: int = 0,
    ) -> _Reply:
        """One request, with its retries inside the deadline. `stream` makes a body of `size` anew for each try."""
        headers = {REQUEST_ID_HEADER: name} if (name := request_id.get()) else {}

        def request(http: httpx.AsyncClient) -> httpx.Request:
            if stream:
                return http.build_request(
                    method, path, content=stream(), headers=headers | {"Content-Length": str(size)}
                )
            try:
                return http.build_request(method, path, json=json, headers=headers)
            except (TypeError, ValueError) as error:
                raise InputError(f"The request for {path} cannot be written as JSON: {error}") from None

        action = f"{method} {path}"
        try:
            async with self._connections.take() as http, asyncio.timeout(self._timeout):
                response = await _send(http, request)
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
            async with asyncio.timeout(timeout), self._connections.take() as http:
                while True:
                    try:
                        response = await http.get("/ready")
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


async def _send(http: httpx.AsyncClient, request: Callable[[httpx.AsyncClient], httpx.Request]) -> httpx.Response:
    for delay in _RETRY_DELAYS:
        try:
            response = await http.send(request(http))
            if response.status_code not in _RETRY_STATUSES:
                return response
        except httpx.TransportError:
            pass  # if it lasts, the final try raises it
        await asyncio.sleep(delay)
    return await http.send(request(http))


@cache
def _tls() -> ssl.SSLContext:
    """Shared, because making one reads every certificate."""
    return httpx.create_ssl_context()


def _reason(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:300]
