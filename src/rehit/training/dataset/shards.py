"""The shard file: a header, token ids, where each document ends, loss masks, and a checksum.

Ids take 2, 3 or 4 bytes, the fewest that hold the shard's largest. A mask is one bit a token. The
checksum also covers the shard's name, so that a shard under another's name counts as damaged.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

SHARD_VERSION = 1

_MAGIC = b"rehittok"
_HEADER = struct.Struct("<8sHH?3xQQ")  # magic, version, bytes an id, has masks, documents, tokens
_CHECKSUM_BYTES = 32


class Tokenised(NamedTuple):
    ids: NDArray[np.uint32]  # (tokens,)
    lengths: NDArray[np.uint32]  # (documents,)
    in_loss: NDArray[np.bool_] | None  # (tokens,); None when every token counts


class ShardInfo(NamedTuple):
    name: str
    documents: int
    tokens: int


def pack_shard(name: str, parts: Sequence[Tokenised]) -> tuple[ShardInfo, bytes]:
    ids = np.concatenate([part.ids for part in parts]).astype("<u4", copy=False)
    lengths = np.concatenate([part.lengths for part in parts])
    ends = np.cumsum(lengths[lengths > 0]).astype("<u4")
    width = max(2, (int(ids.max(initial=0)).bit_length() + 7) // 8)
    stored = ids.astype("<u2") if width == 2 else ids.view(np.uint8).reshape(-1, 4)[:, :width]
    has_masks = any(part.in_loss is not None for part in parts)
    pieces = [
        _HEADER.pack(_MAGIC, SHARD_VERSION, width, has_masks, len(ends), len(ids)),
        stored.tobytes(),
        bytes(-len(ids) * width % 4),
        ends.tobytes(),
    ]
    if has_masks:
        masks = [np.ones(len(part.ids), bool) if part.in_loss is None else part.in_loss for part in parts]
        pieces.append(np.packbits(np.concatenate(masks)).tobytes())
    body = b"".join(pieces)
    return ShardInfo(name, len(ends), len(ids)), body + blake3(name.encode()).update(body).digest()


def check_shard(path: Path, *, read_all: bool = True) -> ShardInfo | None:
    """What the shard holds, or None if it is missing, damaged or of another version."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            magic, version, width, has_masks, documents, tokens = _HEADER.unpack(header)
            left = _aligned(tokens * width) + 4 * documents + has_masks * -(-tokens // 8)
            size = len(header) + left + _CHECKSUM_BYTES
            if (magic, version, size) != (_MAGIC, SHARD_VERSION, path.stat().st_size):
                return None
            if read_all:
                checksum = blake3(path.stem.encode() + header)
                while left and (block := file.read(min(left, 1 << 20))):
                    checksum.update(block)
                    left -= len(block)
                if checksum.digest() != file.read(_CHECKSUM_BYTES):
                    return None
    except (OSError, struct.error):
        return None
    return ShardInfo(path.stem, documents, tokens)


class Shard:
    """Views into a shard's bytes, which are usually mapped from its file."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        _, _, self.width, has_masks, documents, tokens = _HEADER.unpack(data[: _HEADER.size].tobytes())
        ends_at = _HEADER.size + _aligned(tokens * self.width)
        self.ids = data[_HEADER.size : ends_at].data
        self.ends: NDArray[np.uint32] = np.ndarray((documents,), "<u4", data, ends_at)
        self._bits = data[ends_at + 4 * documents : -_CHECKSUM_BYTES] if has_masks else None

    @property
    def has_masks(self) -> bool:
        return self._bits is not None

    def in_loss(self, start: int, stop: int) -> NDArray[np.bool_]:
        if self._bits is None:
            return np.ones(stop - start, bool)
        bits = np.unpackbits(self._bits[start // 8 : -(-stop // 8)])
        return bits[start % 8 : start % 8 + stop - start].view(np.bool_)


def read_ids(pieces: Sequence[bytes | memoryview], width: int) -> NDArray[np.unsignedinteger]:
    """Runs of stored ids, joined."""
    if width != 3:
        return np.frombuffer(b"".join(pieces), f"<u{width}")
    data = b"".join([*pieces, b"\0"])  # each is read as 4 overlapping bytes, of which the last is dropped
    overlapping: NDArray[np.uint32] = np.ndarray((len(data) // 3,), "<u4", data, strides=(3,))
    return overlapping & np.uint32(0xFFFFFF)


def _aligned(num_bytes: int) -> int:
    return num_bytes + -num_bytes % 4
