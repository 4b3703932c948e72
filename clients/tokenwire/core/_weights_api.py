"""The weights protocol. The bytes travel as one safetensors file, which both ends stream.

The safetensors library reads and writes only whole files and buffers. That would cost each end further copies
of the model, so the header is handled here.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import xxhash
from pydantic import BaseModel, TypeAdapter

from tokenwire.core._errors import InputError
from tokenwire.core._validation import StrictModel

VERSION_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$"
_ITEM_BYTES = {"F64": 8, "F32": 4, "BF16": 2, "F16": 2}


class TensorSpec(BaseModel):
    """`dtype` is safetensors' name for it, such as F32."""

    dtype: str
    shape: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


@dataclass(frozen=True)
class Weights:
    """Named tensors. `read` gives one tensor's bytes at a time, so a sender needs no second copy of the model."""

    specs: Mapping[str, TensorSpec]
    read: Callable[[str], memoryview]

    def digest(self) -> str:
        digest = Digest()
        for name, spec in self.specs.items():
            digest.add(name, spec, self.read(name))
        return digest.hex()


class Digest:
    """A checksum of names, dtypes, shapes and bytes that does not depend on the order of the tensors."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def add(self, name: str, spec: TensorSpec, data: memoryview) -> None:
        shape = ",".join(map(str, spec.shape))
        self._lines.append(f"{name} {spec.dtype} {shape} {xxhash.xxh3_128_hexdigest(data)}\n")

    def hex(self) -> str:
        return xxhash.xxh3_128_hexdigest("".join(sorted(self._lines)).encode())


class WeightsVersion(BaseModel):
    version: str
    digest: str


class WeightsInfo(WeightsVersion):
    tensors: dict[str, TensorSpec]


class CommitRequest(StrictModel):
    digest: str


class _Entry(TensorSpec):
    data_offsets: tuple[int, int]


def encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    """What comes before the tensors' bytes: the header's length, then the header."""
    entries, offset = {}, 0
    for name, spec in specs.items():
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, offset + spec.nbytes]}
        offset += spec.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def decode_header(header: bytes, expected: Mapping[str, TensorSpec]) -> dict[str, slice]:
    """Where each tensor lies in the bytes after the header. Raises unless they are exactly the `expected` ones."""
    try:
        listed = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        entries = TypeAdapter(dict[str, _Entry]).validate_python(listed)
    except (ValueError, AttributeError, RecursionError):
        raise InputError("The body is not a safetensors file: its header cannot be read.") from None
    problems = [f"{name} is missing" for name in expected if name not in entries]
    for name, entry in entries.items():
        if name not in expected:
            problems.append(f"{name} is not in the model")
        elif (entry.dtype, entry.shape) != (expected[name].dtype, expected[name].shape):
            problems.append(f"{name} is {entry}, but the model's is {expected[name]}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"These weights do not fit the served model: {'; '.join(problems[:3])}{more}.")
    places, offset = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets != (offset, offset + entry.nbytes):
            raise InputError(f"The body is not a safetensors file: the offsets of {name} overlap or leave a gap.")
        places[name] = slice(*entry.data_offsets)
        offset += entry.nbytes
    return places
