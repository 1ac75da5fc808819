"""Keeps recent responses in memory, for later requests to continue from."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from treadle.server.responses import Json

MAX_STORED_RESPONSES = 10_000
MAX_STORED_BYTES = 256 << 20
ITEM_OVERHEAD_BYTES = 256  # of the objects that hold an item


class Item(NamedTuple):
    """Holds an item of a conversation as JSON, which takes far less memory than its objects."""

    id: str
    json: bytes

    @classmethod
    def encode(cls, item: Json) -> "Item":
        return cls(item["id"], msgspec.json.encode(item))

    def decode(self) -> Json:
        return msgspec.json.decode(self.json, type=Json)


class StoredResponse(NamedTuple):
    """Holds a response with its whole conversation, so that it outlives those before it."""

    json: bytes
    input: list[Item]
    output: list[Item]

    @property
    def num_bytes(self) -> int:
        items = (*self.input, *self.output)
        return len(self.json) + sum(
            len(item.id) + len(item.json) + ITEM_OVERHEAD_BYTES for item in items
        )


class ResponseStore:
    """Holds responses within a count and a size, and drops the least recently used first.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._output_items: dict[str, Item] = {}
        self._num_bytes = 0
        self._lock = threading.RLock()

    def add(self, id: str, response: StoredResponse) -> None:
        """Store a response, unless it is larger than the whole store."""
        if (num_bytes := response.num_bytes) > MAX_STORED_BYTES:
            return
        with self._lock:
            self._responses[id] = response
            self._output_items |= {item.id: item for item in response.output}
            self._num_bytes += num_bytes
            while len(self._responses) > MAX_STORED_RESPONSES or self._num_bytes > MAX_STORED_BYTES:
                self.delete(next(iter(self._responses)))

    def get(self, id: str) -> StoredResponse | None:
        """Return the response with this id, if it is still stored, and count that as a use."""
        with self._lock:
            if id in self._responses:
                self._responses.move_to_end(id)
            return self._responses.get(id)

    def get_item(self, id: str) -> Item | None:
        """Return the output item with this id, if its response is still stored."""
        return self._output_items.get(id)

    def delete(self, id: str) -> None:
        """Drop the response with this id, if there is one."""
        with self._lock:
            if response := self._responses.pop(id, None):
                self._num_bytes -= response.num_bytes
                for item in response.output:
                    del self._output_items[item.id]


def describe_missing(kind: str, id: str) -> str:
    """Return the message for a response or an item that is not in the store."""
    causes = "It was not stored, or it was deleted, or it was lost to a restart or to newer ones"
    return f"{kind} with id {id[:200]!r} not found. {causes}."
