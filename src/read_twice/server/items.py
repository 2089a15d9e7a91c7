"""The output items of recent responses, to which a client's next turn may refer by their ids."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from read_twice.support.checks import require

CAPACITY = 2**25  # characters of all that is kept, and of all that one request refers to


class RecentItems:
    """The oldest goes first. Threads may share one."""

    def __init__(self) -> None:
        self._items: OrderedDict[tuple[bytes, str], str] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def keep(self, owner: bytes, items: Iterable[dict[str, Any]]) -> None:
        with self._lock:
            for item in items:
                self._items[owner, item["id"]] = written = json.dumps(item)
                self._size += len(written)
            while self._size > CAPACITY:
                self._size -= len(self._items.popitem(last=False)[1])

    def resolved(self, owner: bytes, items: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """With each `item_reference` replaced by its item."""
        found = []
        size = 0
        for item in items:
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                written = self._written(owner, str(item.get("id")))
                size += len(written)
                require(size <= CAPACITY, f"The items that `input` refers to may have {CAPACITY:,} characters in all.")
                item = json.loads(written)
            found.append(item)
        return found

    def _written(self, owner: bytes, name: str) -> str:
        with self._lock:
            require(
                (owner, name) in self._items,
                f"The item {name!r:.80} is not kept, or not for this key and `prompt_cache_key`. Send the item itself; "
                "Vercel's SDK does with `store: false`.",
            )
            self._items.move_to_end((owner, name))
            return self._items[owner, name]
