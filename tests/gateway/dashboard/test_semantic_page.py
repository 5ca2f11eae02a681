"""Recent semantic hits and feedback, in Chromium on a real gateway."""

from playwright.sync_api import expect

from tests.gateway.dashboard.steps import SEMANTIC, button
from tests.support.gateway import cache_status, rehit, wait_for

STORED = "How do I reset my <b>password</b>?"
ASKED = (
    "Please, what is the way to reset my <b>password</b>?",
    "How can I reset my <b>password</b>, please?",
)
ANSWER = "Open the app and choose a new password."


def hit_with(gateway, *questions):
    before = len(gateway.admin("api/semantic-hits").json()["hits"])
    for question in questions:
        assert cache_status(gateway.ask(question))["detail"] in ("semantic", "pinned")
    wait_for(lambda: len(gateway.admin("api/semantic-hits").json()["hits"]) == before + len(questions))


def show_hits(page):
    page.get_by_role("link", name="Semantic hits").click()
    return page.locator("#hits article")


def test_marking_an_answer_wrong_warns_if_it_is_pinned_and_ends_all_its_cards(open_page, gateway, provider):
    provider.answer = lambda _: ANSWER
    key = cache_status(gateway.ask(STORED))["key"]
    hit_with(gateway, *ASKED)
    page = open_page(gateway)
    expect(page.locator("#error")).to_contain_text("at 95% confidence")
    cards = show_hits(page)
    sides = cards.last.locator(".text")
    expect(sides).to_have_text([ASKED[0], STORED])
    left, right = (side.bounding_box() for side in sides.all())
    assert left["y"] == right["y"] and left["x"] < right["x"]

    gateway.admin("api/pin", {"key": key, "pinned": True})  # after the cards were drawn
    button(cards.last, "Mark wrong").click()
    button(page, "Keep it").click()
    button(page, "Refresh").click()
    expect(cards.last.locator(".badge")).to_have_text("pinned")
    assert gateway.admin(f"api/entry?key={key}").status_code == 200

    marked, matched = gateway.stats()["semantic"]["feedback_wrong"], cards.filter(has_text=STORED)
    button(cards.last, "Mark wrong").click()
    button(page, "Erase it").click()
    expect(button(cards.last, "Marked wrong")).to_be_disabled()
    expect(button(cards.first, "Answer erased")).to_be_disabled()
    expect(matched.locator("button:enabled")).to_have_count(0)
    assert gateway.admin(f"api/entry?key={key}").status_code == 404
    assert gateway.stats()["semantic"]["feedback_wrong"] == marked + 1


def test_an_faq_answer_has_a_badge_and_a_warning(open_page, gateway, provider, tmp_path):
    provider.answer = lambda _: ANSWER
    (tmp_path / "faq.csv").write_text(f"question,answer\n{STORED},{ANSWER}\n")
    imported = rehit(tmp_path, "import", "--faq", "faq.csv", "--model", "m", "--store", gateway.store)
    assert imported.returncode == 0, imported.stderr
    wait_for(lambda: cache_status(gateway.ask(STORED, {"Cache-Control": "no-store"})).get("hit"))
    hit_with(gateway, ASKED[0])
    page = open_page(gateway)
    cards = show_hits(page)
    expect(cards.locator(".badge")).to_have_text("FAQ")
    button(cards, "Mark wrong").click()
    expect(page.locator("#confirm")).to_contain_text("Erase an FAQ answer?")


def test_hints_follow_the_settings_and_hits_outlast_a_restart(open_page, start_gateway, provider):
    provider.answer = lambda _: ANSWER
    flags, config = ("--upstream", provider.url, *SEMANTIC), "[prices]\nanother = {input = 1}"
    gateway = start_gateway(*flags, config=config)
    page = open_page(gateway)
    expect(page.locator("#error")).to_have_text("Semantic matching is on, and has had no hit yet.")
    gateway.ask(STORED)
    expect(page.locator("#tiles")).to_contain_text("1 call of unknown cost")
    page.close()
    hit_with(gateway, ASKED[0])
    gateway.stop()

    gateway = start_gateway(*flags)
    hit_with(gateway, ASKED[1])
    page = open_page(gateway)
    expect(page.locator("#history-table td")).to_contain_text(["m", "3", "66.7%"])
    expect(show_hits(page)).to_contain_text(list(ASKED[::-1]))
