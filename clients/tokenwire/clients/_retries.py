"""Repeats a request whose failure may pass."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime

import httpx

log = logging.getLogger(__name__)

RETRY_STATUSES = (429, 502, 503, 504)
_RETRY_DELAYS = (0.1, 0.5, 2.0)
_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 30.0
_NOTICE_SECONDS = 60.0


class Retries:
    """A fault gets three more tries. A peer that asks for patience gets it for as long as the deadline allows."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._next_notice = 0.0
        self._jitter = random.Random()  # so that a seeded program's own numbers do not depend on its retries

    async def send(self, request: Callable[[], Awaitable[httpx.Response]], timeout: float) -> httpx.Response:
        """Return the first response that is final, or the last one that there was time for."""
        deadline = time.monotonic() + timeout
        delays = list(_RETRY_DELAYS)
        backoff = _FIRST_BACKOFF
        while True:
            try:
                response = await request()
            except httpx.TransportError:
                if not delays:
                    raise
                await asyncio.sleep(delays.pop(0))
                continue
            if response.status_code not in RETRY_STATUSES:
                return response
            asked = retry_after(response)
            if response.status_code == 429 or asked is not None:
                # Spread out, or all the calls that were refused together would come back together.
                delay = max(asked or 0, backoff) + self._jitter.uniform(0, backoff / 2)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                if time.monotonic() + delay >= deadline:
                    return response
                self._notify(response.status_code, delay)
            elif delays:
                delay = delays.pop(0)
            else:
                return response
            await asyncio.sleep(delay)

    def _notify(self, status: int, delay: float) -> None:
        if delay >= 1 and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _NOTICE_SECONDS
            log.warning("the %s is busy (%d); trying again in %.0f s", self._peer, status, delay)


def retry_after(response: httpx.Response) -> float | None:
    """The seconds that the response's Retry-After asks for, as a number or as a date."""
    value = response.headers.get("retry-after", "")
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    try:
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
