"""Arithmetic on unit vectors that several parts share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Numbers = NDArray[Any]


def normalised(vectors: Numbers) -> Vectors:
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    return (vectors / np.maximum(lengths, 1e-9)).astype(np.float32, copy=False)  # type: ignore[no-any-return]


def packed(vector: Vectors) -> bytes:
    """One byte a dimension, which moves a cosine by about 0.001."""
    return np.rint(vector * (127 / np.abs(vector).max())).astype(np.int8).tobytes()  # type: ignore[no-any-return]


def unpacked(rows: Sequence[bytes]) -> Vectors:
    return normalised(np.frombuffer(b"".join(rows), dtype=np.int8).reshape(len(rows), -1).astype(np.float32))


def group_means(vectors: Vectors, groups: Numbers) -> Vectors:
    """`groups` numbers the rows' groups from 0, without gaps."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    sums = np.add.reduceat(vectors[order], np.cumsum(sizes) - sizes)
    return (sums / sizes[:, None]).astype(np.float32)


class Whitening:
    """Shrinks the directions along which equivalent texts differ, so that the rest decide a cosine."""

    def __init__(self, centre: Vectors, differences: Vectors, shrinkage: float) -> None:
        scatter = differences.T @ differences
        mean_variance = max(float(np.trace(scatter)) / len(scatter), 1e-9)
        scatter[np.diag_indices_from(scatter)] += shrinkage * mean_variance
        self._matrix = np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(scatter / mean_variance)).T)
        self._centre = centre

    def keep_principal(self, vectors: Vectors, dimensions: int) -> None:
        """Drops the directions in which these vectors, once whitened, vary least."""
        whitened = (vectors - self._centre) @ self._matrix
        self._matrix = self._matrix @ np.linalg.eigh(whitened.T @ whitened)[1][:, -dimensions:]

    def __call__(self, vectors: Vectors) -> Vectors:
        return normalised((vectors - self._centre) @ self._matrix)
