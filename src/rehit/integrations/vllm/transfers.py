"""What vLLM's scheduler asks of its workers. Page `i` of a chain lies in the block `block_ids[i]`."""

from typing import NamedTuple

from rehit.core.entry import Entry


class Load(NamedTuple):
    request_id: str
    keys: list[str]
    block_ids: list[int]


class Save(NamedTuple):
    request_id: str
    keys: list[str]
    block_ids: list[int]
    num_stored: int  # these first pages only take the label's tags
    label: Entry
