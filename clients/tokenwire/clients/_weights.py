"""Pushes weights to a policy server."""

import re
from collections.abc import AsyncIterator

from tokenwire.clients._base import ServiceClient
from tokenwire.core import InputError, ServiceError, Weights, WeightsInfo
from tokenwire.core._weights_api import VERSION_PATTERN, Digest, WeightsVersion, encode_header

_CHUNK_BYTES = 1 << 20


class WeightsClient(ServiceClient):
    """Has connections of its own, so a push never queues behind sampling."""

    _role = "policy server"

    async def info(self) -> WeightsInfo:
        return await self._peer.call("GET", "/weights", WeightsInfo)

    async def push(self, weights: Weights, *, version: str) -> None:
        """Return once the server samples from exactly these weights. A push that fails can be repeated."""
        if not re.fullmatch(VERSION_PATTERN, version):
            raise InputError(f"version {version!r} should be 1 to 128 letters, digits or `_.:-`.", param="version")
        digest = Digest()

        async def body() -> AsyncIterator[bytes]:
            nonlocal digest
            digest = Digest()
            yield encode_header(weights.specs)
            for name, spec in weights.specs.items():
                data = weights.read(name)
                digest.add(name, spec, data)
                for start in range(0, len(data), _CHUNK_BYTES):
                    yield bytes(data[start : start + _CHUNK_BYTES])

        try:
            await self._peer.call("PUT", f"/weights/{version}", WeightsVersion, stream=body)
        except ServiceError as error:
            if error.status == 404:
                error.add_note("It takes no weights: is it a teacher or a stock vLLM? Use `tokenwire serve policy`.")
            raise
        sent = WeightsVersion(version=version, digest=digest.hex())
        served = await self._peer.call("POST", f"/weights/{version}/commit", WeightsVersion, {"digest": sent.digest})
        if served != sent:
            raise self._peer.nonsense(f"shows that the push was not applied: sent {sent}, but it serves {served}.")
