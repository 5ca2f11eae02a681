import msgspec

from rehit.core.entry import FOREVER, Entry, Layer, Scope
from rehit.semantic.lookup.hits import Hit, HitLog, recent_hits
from rehit.stores.factory import open_store


class Asked(msgspec.Struct):
    key: str


async def test_a_new_process_overwrites_only_the_oldest_hits():
    with open_store("memory") as store:
        now = store.clock()
        served = Entry(
            key="a", layer=Layer.ANSWER, value=b"", created_at=now, fresh_until=FOREVER, keep_until=FOREVER
        )
        store.put(served)
        for number in range(130):
            if number % 30 == 0:
                log = HitLog(store)
            hit = Hit(now + number / 1000, "t", "", "m", "a", str(number), "", 1.0, "semantic")
            await log.note(hit, Asked(str(number)), Scope(), served)
        assert [int(hit.question) for hit in recent_hits(store, 100)] == list(range(129, 29, -1))
