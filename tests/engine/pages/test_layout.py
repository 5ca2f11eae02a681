import numpy as np
import pytest

from rehit.core.entry import Scope
from rehit.engine.pages.layout import PageLayout
from rehit.engine.pages.memory import HostMemory
from rehit.engine.pages.paging import Pager
from rehit.engine.pages.prefixes import PrefixCache
from rehit.engine.pages.table import Origin, PageTable
from tests.engine.models import used_bytes


def test_tokens_survive_a_page():
    layout = PageLayout(2, 3, 40)
    both = np.random.default_rng(0).standard_normal((2, 2, 3, 20, 40)).astype(np.float16)
    page = layout.from_tokens(*both)
    assert page.shape == layout.exact_shape
    np.testing.assert_array_equal(np.array(layout.to_tokens(page))[..., :20, :], both)


@pytest.mark.parametrize("bits", [8, 4])
def test_an_outlying_key_channel_or_value_token_spoils_no_other(bits):
    layout = PageLayout(1, 1, 64, bits)
    keys, values = np.random.default_rng(0).uniform(-1, 1, (2, 1, 1, 32, 64))
    keys[..., 0], keys[..., 1], values[..., 0, :] = keys[..., 0] * 60_000, 3, values[..., 0, :] * 500
    packed = layout.pack(layout.from_tokens(keys, values))
    assert packed.nbytes == layout.packed_bytes
    restored_keys, restored_values = layout.to_tokens(packed)
    assert np.isfinite(restored_keys).all()
    assert abs(restored_keys - keys)[..., 1:].max() < 1 / (2**bits - 1) + 2e-3
    assert abs(restored_values - values)[..., 1:, :].max() < 1 / (2**bits - 1) + 2e-3


def test_int4_holds_8000_tokens_in_a_third_of_the_memory():
    layout = PageLayout(1, 1, 64, 4)
    pager = Pager(PrefixCache(HostMemory(layout, 16, 250), None, model="m", eviction="lru", ttl_seconds=60))
    table = PageTable(Origin(Scope(), 0), "root", list(range(8000)))
    while table.length < 8000:
        pager.advance(table, pager.reserve(table, 200))
    assert 3 * used_bytes(pager.pool) <= 250 * layout.exact_bytes
