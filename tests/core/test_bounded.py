from rehit.core.bounded import BoundedMap


def test_a_full_map_drops_only_the_item_set_longest_ago():
    remembered = BoundedMap(3)
    for key in "abcad":
        remembered[key] = key.upper()
    remembered.setdefault("e", "E")
    assert remembered == {"a": "A", "d": "D", "e": "E"}
