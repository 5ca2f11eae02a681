import numpy as np
import pytest

from rehit.semantic.index import EXACT_UP_TO, Index
from rehit.semantic.vectors import normalised


@pytest.mark.parametrize(
    ("count", "dimensions", "offset"), [(50, 16, 0), (3 * EXACT_UP_TO, 384, 0), (2 * EXACT_UP_TO, 64, 3)]
)
def test_it_finds_near_vectors_and_forgets_removed_ones(count, dimensions, offset):
    chance = np.random.default_rng(0)
    points = chance.standard_normal((count, dimensions))
    vectors, index = normalised(points + offset), Index(dimensions)
    for row, vector in enumerate(vectors):
        index.add(row, vector)
    for row in range(0, count, 5):
        index.remove(row)
    for row in chance.choice(count, 50, replace=False):
        asked = normalised(points[row] + offset + 0.4 * chance.standard_normal(dimensions))
        items, cosines, found = index.nearest(asked, 5)
        assert (items[0] == row) == (row % 5 != 0) and all(item % 5 for item in items)
        assert np.array_equal(found, vectors[items]) and np.allclose(cosines, found @ asked, atol=1e-5)
        assert list(cosines) == sorted(cosines, reverse=True)
