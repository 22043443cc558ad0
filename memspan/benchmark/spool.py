"""Stores a data file's text in a temporary file, so that gigabytes are parsed once and never held in memory."""

import hashlib
import marshal
import tempfile
import weakref
from functools import lru_cache

from memspan.errors import MemspanError
from memspan.events import Turn

_MAX_CACHED_SESSIONS = 1 << 13


class Spool:
    """Stores each distinct list of turns once, under a sequential index."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer below
        weakref.finalize(self, self._file.close)
        self._index_by_digest: dict[bytes, int] = {}
        self._offsets = [0]
        self.get_turns = lru_cache(_MAX_CACHED_SESSIONS)(self.read_turns)

    def __len__(self) -> int:
        return len(self._index_by_digest)

    def add_turns(self, turns: list[tuple[str, str]]) -> int:
        """Store the (role, text) pairs unless they are already stored, and return their index."""
        payload = marshal.dumps(turns, 2)  # later marshal versions encode equal strings differently by object identity
        index = self._index_by_digest.setdefault(hashlib.sha256(payload).digest()[:16], len(self))
        if index == len(self._offsets) - 1:
            try:
                self._file.seek(self._offsets[-1])
                self._file.write(payload)
            except OSError as error:
                raise MemspanError(f"cannot write a temporary file in {tempfile.gettempdir()}: {error}") from error
            self._offsets.append(self._offsets[-1] + len(payload))
        return index

    def get_byte_count(self, index: int) -> int:
        """Return the stored size in bytes of the turns at `index`."""
        return self._offsets[index + 1] - self._offsets[index]

    def compute_checksum(self) -> bytes:
        return hashlib.sha256(b"".join(self._index_by_digest)).digest()

    def read_turns(self, index: int) -> tuple[Turn, ...]:
        """Read the turns at `index` from disk, without caching them."""
        self._file.seek(self._offsets[index])
        payload = self._file.read(self.get_byte_count(index))
        return tuple([Turn(role, text) for role, text in marshal.loads(payload)])
