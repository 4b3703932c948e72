"""The sender's one copy of the weights in host memory, and how it differs from the copy before."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenwire.core import TensorSpec, Weights
from tokenwire.core._push_file import Part, encode_header
from tokenwire.core._weights_api import ITEM_BYTES, checksum, digest_of

_CHUNK_BYTES = 1 << 20
_INDEX_BYTES = 4


class Snapshot:
    """Elements are compared by their bits, so a delta is lossless for NaN and for the sign of zero too."""

    def __init__(self) -> None:
        self.specs: Mapping[str, TensorSpec] = {}
        self.digest: str | None = None
        self.base: str | None = None
        self._elements: dict[str, NDArray[Any]] = {}
        self._checksums: dict[str, str] = {}
        self._changes: dict[str, NDArray[np.uint32] | None] = {}  # None where the whole tensor is smaller

    def update(self, weights: Weights) -> None:
        """Nothing may be sending it meanwhile."""
        base = self.digest if weights.specs == self.specs else None
        self.specs, self.digest, self.base, self._changes = dict(weights.specs), None, None, {}
        if base is None:
            self._elements = {}
        for name, spec in self.specs.items():
            new = np.frombuffer(weights.read(name), dtype=f"<u{ITEM_BYTES[spec.dtype]}")
            if base is None:
                self._elements[name] = new.copy()
            elif not self._change(name, new):
                continue
            self._checksums[name] = checksum(new.data)
        self.digest, self.base = digest_of(self.specs, self._checksums), base

    def file(self, *, delta: bool) -> tuple[Iterator[bytes], int]:
        """The body of a push in chunks, and its size. A delta is from `base`."""
        changes = self._changes if delta else dict.fromkeys(self.specs)
        parts = [Part(name, None if at is None else len(at), self._checksums[name]) for name, at in changes.items()]
        header, size = encode_header(parts, self.specs, self.base if delta else None)

        def chunks() -> Iterator[bytes]:
            yield header
            for name, indices in changes.items():
                elements = self._elements[name]
                for array in [elements] if indices is None else [indices, elements[indices]]:
                    data = array.view(np.uint8)
                    yield from (data[at : at + _CHUNK_BYTES].tobytes() for at in range(0, len(data), _CHUNK_BYTES))

        return chunks(), size

    def _change(self, name: str, new: NDArray[Any]) -> bool:
        held = self._elements[name]
        differs = held != new
        count = np.count_nonzero(differs)
        if count * (_INDEX_BYTES + new.itemsize) >= new.nbytes or (count and len(new) > 2**32):
            held[:], self._changes[name] = new, None
        elif count:
            indices = np.flatnonzero(differs)
            held[indices], self._changes[name] = new[indices], indices.astype("<u4")
        return bool(count)
