"""A learned linear map on an embedder's vectors, with the threshold that suits it.

Training makes paraphrases closer, and PCA makes the vectors shorter (both from MeanCache, arXiv 2403.02694).
MeanCache trains the whole embedder; here it stays frozen, so a gateway needs no torch.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from blake3 import blake3

from rehit.core.errors import InputError
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.records import Space
from rehit.semantic.vectors import Vectors, normalised

_FORMAT = "rehit projection 1"
_MAX_BYTES = 100_000_000


class _File(msgspec.Struct):
    format: str
    space: Space
    threshold: float
    inputs: int
    outputs: int
    matrix: bytes  # little-endian float32, a row for each input


class Projection(msgspec.Struct, frozen=True):
    space: Space  # the embedder whose vectors it takes
    matrix: Vectors  # (inputs, outputs)
    threshold: float

    def __call__(self, vectors: Vectors) -> Vectors:
        return normalised(vectors @ self.matrix)

    def compressed(self, vectors: Vectors, dimensions: int) -> "Projection":
        """Keeps the principal components of the projected vectors. The threshold then needs retuning."""
        if not 0 < dimensions <= min(self.matrix.shape[1], len(vectors)):
            raise InputError(
                f"Cannot keep {dimensions} dimensions: the vectors have {self.matrix.shape[1]}, "
                f"and there are {len(vectors)} questions to find them from"
            )
        projected = self(vectors)
        components = np.linalg.eigh(projected.T @ projected)[1][:, ::-1][:, :dimensions]
        return msgspec.structs.replace(self, matrix=self.matrix @ components)

    def save(self, path: str | Path) -> None:
        (inputs, outputs), data = self.matrix.shape, self.matrix.astype("<f4").tobytes()
        file = _File(_FORMAT, self.space, float(self.threshold), inputs, outputs, data)
        draft = Path(f"{path}.{os.getpid()}.partial")
        try:
            draft.write_bytes(msgspec.msgpack.encode(file))
            draft.replace(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: str | Path) -> "Projection":
        try:
            with open(path, "rb") as source:
                file = msgspec.msgpack.decode(source.read(_MAX_BYTES), type=_File)
            matrix = np.frombuffer(file.matrix, dtype="<f4").reshape(file.inputs, file.outputs)
        except OSError as error:
            raise InputError(f"Cannot read the projection {path}: {error.strerror}") from error
        except (msgspec.DecodeError, ValueError) as error:
            raise InputError(
                f"{path} is not a projection from `rehit calibrate` or federated training"
            ) from error
        if file.format != _FORMAT or not matrix.size or not np.isfinite(matrix).all():
            raise InputError(f"{path} is damaged, or of a format that this release cannot read")
        return cls(file.space, matrix.astype(np.float32), file.threshold)


class ProjectedEmbedder(Embedder):
    def __init__(self, embedder: Embedder, projection: Projection) -> None:
        if not embedder.made(projection.space):
            raise InputError(
                "The projection was fitted on another embedder: fit it again, or name that embedder"
            )
        self._embedder, self._projection = embedder, projection
        self.identity = f"{embedder.identity} {blake3(projection.matrix.tobytes()).hexdigest(12)}"

    def embed(self, texts: Sequence[str]) -> Vectors:
        return self._projection(self._embedder.embed(texts))

    def knows_script(self, text: str) -> bool:
        return self._embedder.knows_script(text)

    def reads_whole(self, text: str) -> bool:
        return self._embedder.reads_whole(text)
