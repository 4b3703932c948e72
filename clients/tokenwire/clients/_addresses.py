"""Finds the servers behind a URL."""

import asyncio
import socket
from ipaddress import ip_address
from urllib.request import getproxies

import httpx

from tokenwire.core._access import is_loopback

_SECONDS = 10


async def addresses(url: str) -> list[str] | None:
    """A URL for each address of a name. None if the lookup fails.

    Also a lone address is given, since the name may reach a second server before the next lookup shows it.
    """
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
    proxied = getproxies().keys() & {"http", "all"}  # NO_PROXY may list the name, and not its address
    if len(hosts) == 1 and (proxied or is_loopback(parsed.host)):
        return [url]
    return [str(parsed.copy_with(host=host)).rstrip("/") for host in hosts]
