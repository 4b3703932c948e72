"""Finds the servers behind a URL."""

import asyncio
import socket
from ipaddress import ip_address

import httpx

_SECONDS = 10


async def addresses(url: str) -> list[str] | None:
    """A URL for each address of a name that has several, and otherwise `url`. None if the lookup fails."""
    parsed = httpx.URL(url)
    if parsed.scheme == "https":  # a certificate names the host, not its addresses
        return [url]
    try:
        async with asyncio.timeout(_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(parsed.host, None, type=socket.SOCK_STREAM)
    except (OSError, TimeoutError):
        return None
    hosts = sorted({str(info[4][0]) for info in found})
    # A server with both kinds of address is still one server.
    hosts = [host for host in hosts if ip_address(host).version == 4] or hosts
    return [str(parsed.copy_with(host=host)).rstrip("/") for host in hosts] if len(hosts) > 1 else [url]
