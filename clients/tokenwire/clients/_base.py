"""What the clients of a single service share."""

from collections.abc import Mapping
from typing import ClassVar, Self

import httpx

from tokenwire.clients._peer import Peer


class ServiceClient:
    """`timeout` is the deadline of one call, in seconds, and starts once it is among the `concurrency` in flight.

    `api_key` defaults to TOKENWIRE_API_KEY. `headers` go with every request.
    """

    _role: ClassVar[str]
    _key_advice: ClassVar[str] = ""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float = 600.0,
        concurrency: int = 8,
        transport: httpx.AsyncBaseTransport | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._peer = Peer(
            self._role,
            url,
            connections=concurrency,
            api_key=api_key,
            timeout=timeout,
            transport=transport,
            headers=headers,
            key_advice=self._key_advice,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._peer.aclose()

    async def wait_ready(self, timeout: float = 600.0) -> None:
        await self._peer.wait_ready(timeout)
