import pytest

from rehit.core.errors import ConfigError
from rehit.core.prices import Price, find_price
from rehit.core.units import format_size, parse_duration, parse_size


def test_quantities_as_people_write_them():
    assert [parse_duration(text) for text in ("90s", " 1.5 H", "7d", "30", 2)] == [90, 5400, 604_800, 30, 2]
    assert [parse_size(text) for text in ("500MB", "1 gib", "2k", "7")] == [5 * 10**8, 2**30, 2000, 7]
    assert [format_size(size) for size in (12, 999_900, 1_234_000)] == ["12 B", "1 MB", "1.23 MB"]


@pytest.mark.parametrize("value", ["", "-1", "1,5h", "1y", "nan", "9" * 400, True, None, float("inf")])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ConfigError, match="--ttl"):
        parse_duration(value, "--ttl")


def test_the_closest_price_wins():
    prices = {"*": Price(1), "gpt-*": Price(2), "gpt-mini": Price(3)}
    assert [find_price(prices, model).input for model in ("other", "gpt-large", "gpt-mini")] == [1, 2, 3]
