"""The dashboard in Chromium, on a real gateway."""

import pytest
from playwright.sync_api import expect

from tests.support.gateway import ADMIN_TOKEN, Gateway, cache_status, is_hit, wait_for
from tests.support.provider import Provider

MARKUP = '<img src="x" onerror="alert(1)"><script>alert(2)</script><b>bold</b>'


@pytest.fixture
def gateway(start_gateway, provider):
    return start_gateway("--upstream", provider.url, config="[prices]\nm = {input = 10000, output = 0}")


def show_entries(page, gateway, count):
    wait_for(lambda: gateway.stats()["entries"] == count)
    page.get_by_role("link", name="Entries").click()
    return page.locator("#entry-rows tr")


def test_signs_in_shows_live_figures_and_says_when_the_gateway_is_gone(open_page, gateway):
    page = open_page(gateway, "/rehit")
    for token in ("wröng", ADMIN_TOKEN):
        expect(page.locator("#overview")).to_be_hidden()
        page.get_by_label("Admin token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("That is not the admin token.")).to_be_visible(visible=token != ADMIN_TOKEN)
    expect(page.locator("#layers")).to_contain_text("No requests yet")

    for _ in range(4):
        gateway.ask("Hi")
    cells = page.locator("#layers tbody tr", has_text="answer").locator("td")
    expect(cells).to_contain_text(["answer", "75.0%", "3", "1", "45", "0.30"])
    assert "–" not in cells.all_inner_texts()
    expect(page.locator("#reasons")).to_contain_text("answer: absent")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 380

    gateway.stop()
    expect(page.locator("#problem")).to_contain_text("The gateway does not answer")


def test_browses_pins_and_purges_and_keeps_text_as_text(open_page, gateway, provider):
    provider.answer = lambda request: f"About {request['messages'][0]['content']}"
    for number in range(55):
        gateway.ask(f"Question {number}", {"Rehit-Tags": "old" if number < 5 else "new"})
    gateway.ask(MARKUP, {"Rehit-Tags": "<i>tag</i>", "Rehit-Namespace": MARKUP}, model=MARKUP, stream=True)
    page = open_page(gateway)
    rows = show_entries(page, gateway, 56)
    assert ADMIN_TOKEN not in page.url
    expect(rows).to_have_count(50)
    page.get_by_role("button", name="More").click()
    expect(rows).to_have_count(56)

    page.get_by_label("Search").fill("ABOUT <script>")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    rows.click()
    expect(page.locator("#detail .text")).to_contain_text([MARKUP, f"About {MARKUP}"])
    assert (
        page.locator("main img, main script, main b, dialog img, dialog script, dialog b, dialog i").count()
        == 0
    )

    page.get_by_role("button", name="Pin", exact=True).click()
    expect(rows).to_contain_text("pinned")
    assert len(gateway.admin("api/entries?pinned=true").json()["entries"]) == 1
    rows.click()
    page.get_by_role("button", name="Purge this entry").click()
    expect(rows).to_have_count(0)

    for by, purged in (("tag", 5), ("everything", 50)):
        page.get_by_role("button", name="Purge…").click()
        page.get_by_label("Purge by").select_option(label=by)
        if by == "tag":
            page.get_by_label("Value").fill("old")
        page.get_by_role("button", name="Purge", exact=True).click()
        expect(page.locator("#toast")).to_have_text(f"Purged {purged} entries.")
        assert not is_hit(gateway.ask("Question 0", {"Cache-Control": "no-store"}))


def test_shows_a_semantic_hits_two_questions_and_marks_it_wrong(open_page, start_gateway, provider):
    provider.answer = lambda _: "Open the app and choose a new password."
    gateway = start_gateway(
        "--upstream", provider.url, "--semantic", "--similarity", 0.7, "--audit-rate", 1, "--judge", "local"
    )
    stored, asked = (
        "How do I reset my <b>password</b>?",
        "Please, what is the way to reset my <b>password</b>?",
    )
    key = cache_status(gateway.ask(stored))["key"]
    assert cache_status(gateway.ask(asked))["detail"] == "semantic"
    wait_for(lambda: gateway.admin("api/semantic-hits").json()["hits"])
    page = open_page(gateway)
    expect(page.locator("#error")).to_contain_text("0 wrong of 1")
    expect(page.locator("#error")).to_contain_text("at 95% confidence")

    page.get_by_role("link", name="Semantic hits").click()
    sides = page.locator("#hits .text")
    expect(sides).to_have_text([asked, stored])
    left, right = (side.bounding_box() for side in sides.all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    page.get_by_role("button", name="Mark wrong").click()
    expect(page.get_by_role("button", name="Marked wrong")).to_be_disabled()
    assert gateway.admin(f"api/entry?key={key}").status_code == 404
    wait_for(lambda: gateway.stats()["semantic"]["feedback_wrong"] == 1)


def test_shows_replica_load_and_shadow_mode(open_page, tmp_path, provider):
    with Provider() as other:
        flags = "--upstream", provider.url, "--upstream", other.url, "--routing", "round-robin", "--shadow"
        with Gateway(tmp_path, *flags) as gateway:
            for text in "ABCA":
                gateway.ask(text)
            page = open_page(gateway)
            expect(page.locator("#replicas").get_by_text("2 sent, 0 in flight")).to_have_count(2)
            expect(page.locator("#shadow")).to_contain_text("25.0%1 request would have hit")
