"""What the server keeps between requests, under a cap on memory."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any


def key_of(ids: Sequence[int], before: bytes) -> bytes:
    """A name for these tokens, as they follow those that `before` names."""
    return hashlib.sha256(before + array("q", ids).tobytes()).digest()


class LRUCache:
    """The least recently used entry goes first. An entry is whole when it is put, and never changes afterwards.

    Attributes:
        capacity: in bytes.
        nbytes: what the entries take.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._entries: OrderedDict[bytes, Any] = OrderedDict()

    def get(self, key: bytes) -> Any:
        """The entry, or None."""
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, entry: Any) -> None:
        """`entry` has `nbytes`. One that is larger than the whole store is not kept."""
        if self.get(key) is not None or entry.nbytes > self.capacity:
            return
        self._entries[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.capacity:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
