from rehit.core.entry import FOREVER, Entry, Layer
from rehit.gateway.dashboard import browsing
from rehit.stores.factory import open_store
from tests.support.gateway import cache_status, wait_for


def test_the_page_is_open_and_its_data_is_not(gateway):
    key = cache_status(gateway.ask("half a pair: \ud800"))["key"]
    page = gateway.client.get("/rehit/")
    assert page.status_code == 200 and "default-src 'none'" in page.headers["content-security-policy"]
    assert gateway.client.get("/rehit/static/routes.py").status_code == 404
    for route in ("entries", f"entry?key={key}", "semantic-hits", "pin", "features"):
        assert (
            gateway.client.get(f"/rehit/api/{route}", headers={"authorization": "Bearer sk-one"}).status_code
            == 401
        )

    (entry,) = wait_for(lambda: gateway.admin("api/entries").json()["entries"])
    assert (entry["question"], entry["answer"], entry["tags"]) == ("half a pair: \ud800", "answer 1", [])
    assert gateway.admin("api/entries?offset=-1").status_code == 400
    assert gateway.admin("api/pin", {"key": key}).status_code == 400
    assert gateway.admin("api/pin", {"key": "absent", "pinned": True}).status_code == 404
    for pinned in (True, False):
        gateway.admin("api/pin", {"key": key, "pinned": pinned})
        assert gateway.admin(f"api/entry?key={key}").json()["pinned"] is pinned


def test_a_long_search_goes_on_where_it_stopped(monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", -1)
    with open_store("memory") as store:
        times = {"created_at": store.clock(), "fresh_until": FOREVER, "keep_until": FOREVER}
        for key, layer, value in (
            ("a", Layer.FUNCTION, b"needle"),
            ("b", Layer.KV, b"needle"),
            ("c", Layer.FUNCTION, b"\0\xff"),
        ):
            store.put(Entry(key=key, layer=layer, value=value, **times))
        offset, pages = 0, []
        while offset is not None:
            page = browsing.list_entries(store, "Needle", "", False, offset)
            offset = page["next"]
            pages.append([entry["key"] for entry in page["entries"]])
        assert browsing.list_entries(store, "", "", False, 0, limit=0) == {"entries": [], "next": 0}
    assert pages == [[], [], ["a"]]
