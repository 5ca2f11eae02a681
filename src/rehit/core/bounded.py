"""A dictionary of limited size, for what a process remembers and can afford to forget."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedMap(OrderedDict[Key, Value]):
    """Drops the item that was set longest ago once it holds more than `max_items`.

    Reading an item does not renew it, so a read is as fast as a plain dictionary's.
    """

    def __init__(self, max_items: int) -> None:
        super().__init__()
        self.max_items = max_items

    def __setitem__(self, key: Key, value: Value) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)
        if len(self) > self.max_items:
            self.popitem(last=False)
