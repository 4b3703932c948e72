"""The server's one copy of the weights in host memory. A push is written into it, and the engine loads from it."""

import asyncio
import mmap
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping

import numpy as np
from starlette.requests import ClientDisconnect

from tokenwire.core import InputError, TensorSpec, Weights
from tokenwire.core._push_file import Part, decode_header
from tokenwire.core._weights_api import ITEM_BYTES, checksum, digest_of
from tokenwire.services._errors import RefusalError

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_STALL_SECONDS = 120
_ALIGNMENT = 64


class Staging:
    """`digest` is None until a push has arrived whole, and again from the moment that the next one starts to write.

    The engine has its own copy, so a push that breaks off costs only the base of the next delta.
    """

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self.specs = specs
        self.digest: str | None = None
        self.offsets: dict[str, int] = {}
        size = 0
        for name, spec in specs.items():
            self.offsets[name] = size
            size += spec.nbytes + -spec.nbytes % _ALIGNMENT
        if sys.platform == "linux":  # unlike /dev/shm, this has no size limit in a container and goes with the process
            descriptor = os.memfd_create("tokenwire-weights")
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
            self._file = os.fdopen(descriptor, "r+b")
        else:
            self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            self.path = self._file.name
        self._file.truncate(size)
        self._memory = memoryview(mmap.mmap(self._file.fileno(), size))
        self._checksums: dict[str, str] = {}

    @property
    def weights(self) -> Weights:
        return Weights(self.specs, self._tensor)

    async def receive(self, chunks: AsyncIterator[bytes]) -> str:
        """Returns the new digest."""
        body = _Body(chunks)
        header_bytes = int.from_bytes(await body.read(8), "little")
        if header_bytes > _MOST_HEADER_BYTES:
            raise InputError("The body is not a safetensors file: it does not start with the length of a header.")
        parts, base = decode_header(bytes(await body.read(header_bytes)), self.specs)
        if base and base != self.digest:
            raise RefusalError(409, f"This delta builds on {base:.32}, which the server does not hold. Push in full.")
        self.digest = None
        for part in parts:
            await self._write(part, body)
            self._checksums[part.name] = checksum(self._tensor(part.name))
            if part.checksum not in (None, self._checksums[part.name]):
                raise RefusalError(409, f"{part.name} does not have its checksum. Push again, in full.")
        if not await body.ended():
            raise InputError("The body goes on after its last tensor. Send one safetensors file.")
        self.digest = digest_of(self.specs, self._checksums)
        return self.digest

    def _tensor(self, name: str) -> memoryview:
        return self._memory[self.offsets[name] : self.offsets[name] + self.specs[name].nbytes]

    async def _write(self, part: Part, body: "_Body") -> None:
        if part.changed is None:
            await body.fill(self._tensor(part.name))
            return
        width = ITEM_BYTES[self.specs[part.name].dtype]
        elements = np.frombuffer(self._tensor(part.name), dtype=f"<u{width}")
        indices = np.frombuffer(await body.read(4 * part.changed), dtype="<u4")
        if indices.max(initial=0) >= len(elements):
            raise InputError(f"{part.name} has {len(elements)} elements, and an index lies past them.")
        elements[indices] = np.frombuffer(await body.read(width * part.changed), dtype=elements.dtype)


class _Body:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    async def read(self, size: int) -> memoryview:
        buffer = memoryview(np.empty(size, dtype=np.uint8).data)
        await self.fill(buffer)
        return buffer

    async def fill(self, buffer: memoryview) -> None:
        filled, size = 0, len(buffer)
        while filled < size:
            if await self.ended():
                raise InputError(f"The body ended {size - filled} bytes early. Send a whole safetensors file.")
            part, self._rest = self._rest[: size - filled], self._rest[size - filled :]
            buffer[filled : filled + len(part)] = part
            filled += len(part)

    async def ended(self) -> bool:
        if not self._rest:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    self._rest = memoryview(await anext(self._chunks, b""))
            except (TimeoutError, ClientDisconnect):
                raise RefusalError(408, "The push broke off. The old weights are still served.") from None
        return not self._rest
