"""Signing in, the overview and outages, in Chromium on a real gateway."""

import signal

from playwright.sync_api import expect

from tests.gateway.dashboard.steps import EXACT, MARKUP, button, has_no_markup, show_entries, store_answer
from tests.support.gateway import ADMIN_TOKEN, Gateway
from tests.support.provider import Provider


def test_signs_in_shows_live_figures_and_says_when_the_gateway_is_gone(open_page, start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, config="[prices]\nm = {input = 10000, output = 0}")
    page = open_page(gateway, "/rehit")
    for token in ("wröng", ADMIN_TOKEN):
        expect(page.locator("#overview")).to_be_hidden()
        page.get_by_label("Admin token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("That is not the admin token.")).to_be_visible(visible=token != ADMIN_TOKEN)
    expect(page.locator("#layers")).to_contain_text("No requests yet")
    expect(page.locator("#error")).to_contain_text("They need --semantic")
    expect(page.locator("#tiles")).not_to_contain_text("prices")

    for _ in range(4):
        gateway.ask("Hi")
    cells = page.locator("#layers tbody tr", has_text="answer").locator("td")
    expect(cells).to_contain_text(["answer", "75.0%", "3", "1", "45", "0.30"])
    assert "–" not in cells.all_inner_texts()
    expect(page.locator("#reasons")).to_contain_text("answer: absent")
    expect(page.locator("#history-table td")).to_have_text(["m", "4", "75.0%", "45", "0.30", "0.10"])

    gateway.post("/v1/files", b"")
    expect(page.locator("#tiles")).to_contain_text("60.0%of 5 requests, 1 bypassed")
    expect(page.locator("#routes")).to_contain_text("/v1/files")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 380

    gateway.stop()
    expect(page.locator("#problem")).to_contain_text("The gateway does not answer")


def test_shows_the_history_by_every_label_and_keeps_the_choice_over_a_reload(open_page, gateway):
    for _ in range(4):
        gateway.ask("Hi", {"Rehit-Tags": "release-7", "Rehit-Namespace": MARKUP}, "sk-support", model="own")
    page = open_page(gateway)
    for by, label in (("model", "own"), ("tenant", "support"), ("namespace", MARKUP), ("tag", "release-7")):
        page.get_by_label("Group by").select_option(by)
        row = page.locator("#history-table tr", has=page.get_by_text(label, exact=True))
        expect(row.locator("td")).to_have_text([label, "4", "75.0%", "45", "unknown", "unknown"])
        assert has_no_markup(page)
    page.get_by_label("Period").select_option("7")
    page.get_by_label("Measure").select_option("tokens")

    page.reload()
    expect(page.locator("#history-table")).to_contain_text("release-7")
    columns = page.get_by_role("img", name="Daily tokens").locator("> div")
    expect(columns).to_have_count(7)
    today = gateway.admin("api/history").json()["rows"][-1]
    saved, spent = today["tokens_saved"], today["tokens_spent"]
    assert columns.last.get_attribute("title") == f"{today['day']}: {saved:,} saved, {spent:,} spent"
    page.get_by_label("Group by").select_option("day")
    expect(page.locator("#history-table")).to_contain_text(today["day"])


def test_shows_a_cause_of_misses_and_copies_its_fix(open_page, gateway):
    for second in range(10, 30):
        system = {"role": "system", "content": f"{MARKUP} The time is 2026-03-04T10:11:{second}Z."}
        gateway.ask("", EXACT, messages=[system, {"role": "user", "content": "When do you open?"}])
    report = gateway.admin("api/causes").json()
    (cause,) = (cause for cause in report["causes"] if cause["kind"] == "timestamp")
    page = open_page(gateway)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("link", name="Save more").click()
    card = page.locator(".cause", has_text=cause["title"])
    expect(card).to_contain_text(f"{cause['misses']} misses")
    assert has_no_markup(page)
    for copier, text in (
        (button(card, "Copy"), cause["fix"]),
        (button(page, "Copy all fixes"), report["fixes"]),
    ):
        copier.click()
        assert "[[ignore]]" in text and page.evaluate("() => navigator.clipboard.readText()") == text


def test_a_frozen_gateway_is_offline_until_it_thaws(open_page, gateway):
    page = open_page(gateway)
    expect(page.locator("#status")).to_have_text("Live")
    gateway.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#status")).to_have_text("Offline")
    finally:
        gateway.process.send_signal(signal.SIGCONT)
    expect(page.locator("#status")).to_have_text("Live")


def test_a_tab_opened_during_an_outage_fills_afterwards(open_page, gateway):
    store_answer(gateway, "Hi")
    page = open_page(gateway)
    page.context.set_offline(True)
    rows = show_entries(page)
    expect(page.locator("#load-problem")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(rows).to_have_count(1)
    expect(page.locator("#load-problem")).to_be_hidden()


def test_shows_replica_load_shadow_mode_and_list_prices(open_page, tmp_path, provider):
    with Provider() as other:
        flags = "--upstream", provider.url, "--upstream", other.url, "--routing", "round-robin", "--shadow"
        with Gateway(tmp_path, *flags) as gateway:
            for text in "ABCA":
                gateway.ask(text, model="gpt-4o")
            page = open_page(gateway)
            expect(page.locator("#replicas").get_by_text("2 sent, 0 in flight")).to_have_count(2)
            expect(page.locator("#shadow")).to_contain_text("25.0%1 request would have hit")
            expect(page.locator("#tiles")).to_contain_text("$0.0003 spent")
