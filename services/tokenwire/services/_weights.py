"""The policy's `/weights` routes, for any engine. A push is staged whole and checked before the engine sees it."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Protocol

import numpy as np
from fastapi import FastAPI, Path, Request
from starlette.requests import ClientDisconnect

from tokenwire.core import InputError, TensorSpec, Weights, WeightsInfo
from tokenwire.core._weights_api import VERSION_PATTERN, CommitRequest, WeightsVersion, decode_header
from tokenwire.services._errors import RefusalError
from tokenwire.services._loader import Loader

_Version = Annotated[str, Path(pattern=VERSION_PATTERN)]
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_STALL_SECONDS = 120


class WeightsHolder(Protocol):
    served: WeightsInfo

    async def load(self, weights: Weights, version: str) -> None:
        """Switch between two forward passes, and set `served` from what the model then holds."""


@dataclass(frozen=True)
class _Staged:
    version: str
    digest: str
    weights: Weights


def add_weights_routes(app: FastAPI, loader: Loader[WeightsHolder]) -> None:
    staged: _Staged | None = None
    one_at_a_time = asyncio.Lock()

    @app.get("/weights")
    async def weights_info() -> WeightsInfo:
        """The version being served, and the tensors that a push must have."""
        return (await loader.get()).served

    @app.put("/weights/{version}")
    async def stage_weights(version: _Version, request: Request) -> WeightsVersion:
        """Take a safetensors file as the body, and hold it in place of any staged before. Sampling is untouched."""
        nonlocal staged
        engine = await loader.get()
        async with one_at_a_time:
            staged = None
            weights = await _receive(_Body(request), engine.served.tensors)
            staged = _Staged(version, await asyncio.to_thread(weights.digest), weights)
            return WeightsVersion(version=version, digest=staged.digest)

    @app.post("/weights/{version}/commit")
    async def commit_weights(version: _Version, body: CommitRequest) -> WeightsVersion:
        """Serve the staged weights if they have this digest. Safe to repeat."""
        nonlocal staged
        engine = await loader.get()
        async with one_at_a_time:
            if staged is not None and staged.version == version:
                if staged.digest != body.digest:
                    raise RefusalError(409, f"The staged weights have the digest {staged.digest}. Send them again.")
                await engine.load(staged.weights, version)
                staged = None
            elif (engine.served.version, engine.served.digest) != (version, body.digest):
                raise RefusalError(409, f"Version {version} is not staged. PUT it first; is another trainer pushing?")
            return WeightsVersion(version=engine.served.version, digest=engine.served.digest)


class _Body:
    def __init__(self, request: Request) -> None:
        self._chunks = request.stream()
        self._rest = memoryview(b"")

    async def read(self, size: int) -> memoryview:
        buffer, filled = memoryview(np.empty(size, dtype=np.uint8).data), 0
        while filled < size:
            if await self.ended():
                raise InputError(f"The body ended {size - filled} bytes early. Send a whole safetensors file.")
            part, self._rest = self._rest[: size - filled], self._rest[size - filled :]
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return buffer

    async def ended(self) -> bool:
        if not self._rest:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    self._rest = memoryview(await anext(self._chunks, b""))
            except (TimeoutError, ClientDisconnect):
                raise RefusalError(408, "The push broke off. The old weights are still served.") from None
        return not self._rest


async def _receive(body: _Body, specs: Mapping[str, TensorSpec]) -> Weights:
    header_bytes = int.from_bytes(await body.read(8), "little")
    if header_bytes > _MOST_HEADER_BYTES:
        raise InputError("The body is not a safetensors file: it does not start with the length of a header.")
    places = decode_header(bytes(await body.read(header_bytes)), specs)
    data = await body.read(sum(spec.nbytes for spec in specs.values()))
    if not await body.ended():
        raise InputError("The body goes on after its last tensor. Send one safetensors file.")
    return Weights(specs, lambda name: data[places[name]])
