import math
import random

import pytest

from rehit.core.entry import Entry
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.options import RefreshOptions

ENTRY = Entry(key="k", layer="answer", value=b"", created_at=0, fresh_until=1000, keep_until=1000, seconds=2)


@pytest.mark.parametrize("left", [0.5, 2, 6, 60])
def test_the_chance_of_renewal_follows_xfetch(left):
    refresher = Refresher(RefreshOptions(min_hits=1), random.Random(1).random)
    share = sum(refresher.is_due(ENTRY, 1000 - left) for _ in range(5000)) / 5000
    assert share == pytest.approx(math.exp(-left / ENTRY.seconds), abs=0.02)


def test_the_limit_starts_again_each_hour():
    refresher = Refresher(RefreshOptions(tokens_per_hour=10))
    assert [refresher.afford(6, None, now) for now in (0, 3599, 3600)] == [True, False, True]


def test_a_limit_of_nothing_turns_it_off():
    assert Refresher(RefreshOptions()).is_watching(ENTRY, 999)
    assert not Refresher(RefreshOptions(tokens_per_hour=0)).is_watching(ENTRY, 999)
