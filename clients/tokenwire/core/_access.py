"""Addresses and the bearer token."""

import os
import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from tokenwire.core._errors import InputError

API_KEY_VARIABLE = "TOKENWIRE_API_KEY"


def resolve_key(given: str | None = None) -> str | None:
    """`given`, or else the environment's. Checked here, because HTTP libraries quote a bad header in their errors."""
    key = (given or os.environ.get(API_KEY_VARIABLE, "")).strip()  # a key from a file often ends in a newline
    if not re.fullmatch("[!-~]*", key):
        raise InputError(f"An API key ({API_KEY_VARIABLE}) can hold only printable ASCII, without spaces.")
    return key or None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_url(url: str) -> str:
    """A service's base URL. It ends up in errors and run folders, so it may hold no secret."""
    if "@" in url or "?" in url:
        raise InputError(f"a service's URL cannot hold credentials or a query; put the key in {API_KEY_VARIABLE}")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.split() == [url]
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"{url!r} is not a URL like http://host:8000")
    return url.rstrip("/")
