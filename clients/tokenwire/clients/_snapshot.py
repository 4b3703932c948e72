"""The weights that are being sent, in host memory, and how they differ from those before."""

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
        self._lent = False
        self._elements: dict[str, NDArray[Any]] = {}
        self._checksums: dict[str, str] = {}
        self._changes: dict[str, NDArray[np.uint32] | None] = {}  # None where the whole tensor is smaller

    def update(self, weights: Weights) -> None:
        """Nothing may be sending it meanwhile."""
        base = self.digest if (weights.specs, weights.lent) == (self.specs, self._lent) else None
        self.specs, self._lent = dict(weights.specs), weights.lent
        self.digest, self.base, self._changes = None, None, {}
        if base is None:
            self._elements = {}
        for name, spec in self.specs.items():
            new = np.frombuffer(weights.read(name), dtype=f"<u{ITEM_BYTES[spec.dtype]}")
            before, self._checksums[name] = self._checksums.get(name), checksum(new.data)
            if base is None or weights.lent:
                self._elements[name] = new if weights.lent else new.copy()
            if base is not None and self._checksums[name] != before:
                self._changes[name] = None if weights.lent else self._take(name, new)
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

    def _take(self, name: str, new: NDArray[Any]) -> NDArray[np.uint32] | None:
        held = self._elements[name]
        differs = held != new
        if np.count_nonzero(differs) * (_INDEX_BYTES + new.itemsize) >= new.nbytes or len(new) > 2**32:
            held[:] = new
            return None
        indices = np.flatnonzero(differs)
        held[indices] = new[indices]
        return indices.astype("<u4")
