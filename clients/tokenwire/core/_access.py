"""Addresses and the bearer token."""

import os
import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from tokenwire.core._errors import InputError

API_KEY_VARIABLE = "TOKENWIRE_API_KEY"


def resolve_key(given: str | None = None) -> str | None:
    """`given`, where "" is no key, or else the environment's. Checked, because HTTP libraries quote a bad header."""
    key = (os.environ.get(API_KEY_VARIABLE, "") if given is None else given).strip()  # a file's may end in a newline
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
