"""Listing, searching, pinning and purging, in Chromium on a real gateway."""

from playwright.sync_api import expect

from tests.gateway.dashboard.steps import MARKUP, button, has_no_markup, search, show_entries, store_answer
from tests.support.gateway import ADMIN_TOKEN, wait_for


def test_text_stays_text(open_page, gateway, provider):
    provider.answer = lambda request: f"About {request['messages'][0]['content']}"
    store_answer(gateway, "Another question")
    store_answer(
        gateway, MARKUP, {"Rehit-Tags": "<b>t</b>", "Rehit-Namespace": MARKUP}, model=MARKUP, stream=True
    )
    wait_for(lambda: gateway.stats()["entries"] == 2)
    page = open_page(gateway)
    rows = show_entries(page)
    expect(rows).to_have_count(2)
    assert ADMIN_TOKEN not in page.url
    search(page, "ABOUT <script>")
    expect(rows).to_have_count(1)
    rows.click()
    expect(page.locator("#detail .message .text")).to_have_text([MARKUP, f"About {MARKUP}"])
    assert has_no_markup(page)


def test_the_keyboard_moves_through_the_rows_and_opens_one(open_page, gateway):
    for text in "ABC":
        store_answer(gateway, text)
    page = open_page(gateway)
    rows = show_entries(page)
    rows.first.focus()
    for key, at in (("Tab", 1), ("Tab", 2), ("Shift+Tab", 1)):
        page.keyboard.press(key)
        expect(rows.nth(at)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#detail .user .text")).to_have_text("B")
    page.keyboard.press("Escape")
    expect(rows.nth(1)).to_be_focused()


def test_pinning_or_purging_one_entry_keeps_the_list(open_page, gateway):
    for number in range(55):
        store_answer(gateway, f"Question {number}")
    page = open_page(gateway)
    rows = show_entries(page)
    expect(page.locator("#entry-count")).to_have_text("50 entries so far.")
    rows.first.click()
    button(page, "Purge this entry").click()
    expect(rows).to_have_count(49)
    button(page, "More").click()
    expect(rows).to_have_count(54)

    rows.last.click()
    button(page, "Pin").click()
    expect(rows.last.locator(".badge")).to_have_text("pinned")
    expect(rows.last).to_be_focused()
    assert rows.count() == 54 and len(gateway.admin("api/entries?pinned=true").json()["entries"]) == 1

    rows.last.click()
    button(page, "Purge this entry").click()
    expect(page.locator("#confirm")).to_contain_text("Erase a pinned answer?")
    button(page, "Erase it").click()
    expect(page.locator("#entry-count")).to_have_text("53 entries.")


def test_purging_everything_needs_its_own_word_and_a_double_click_purges_once(open_page, gateway):
    for number in range(5):
        store_answer(gateway, f"Question {number}", {"Rehit-Tags": "old" if number < 2 else "new"})
    page = open_page(gateway)
    rows, purges = show_entries(page), []
    page.on("request", lambda sent: sent.url.endswith("/purge") and purges.append(sent.post_data_json))
    by, value, purge = page.get_by_label("Purge by"), page.get_by_label("Value"), button(page, "Purge")

    button(page, "Purge…").click()
    value.fill("everything")
    by.select_option("all")
    expect(purge).to_be_disabled()
    value.fill("everything")
    button(page, "Cancel").click()
    button(page, "Purge…").click()
    expect(by).to_have_value("tag")
    expect(purge).to_be_disabled()

    value.fill("old")
    purge.dblclick()
    expect(rows).to_have_count(3)
    expect(page.locator("#toast")).to_have_text("Purged 2 entries.")

    button(page, "Purge…").click()
    by.select_option("all")
    value.fill("yes")
    value.press("Enter")
    value.fill("everything")
    purge.click()
    expect(page.locator("#toast")).to_have_text("Purged 3 entries.")
    assert purges == [{"tag": "old"}, {"all": True}]


def test_a_search_skips_the_digits_of_hashes_and_gives_no_count_until_it_ends(open_page, gateway):
    key = store_answer(gateway, "Where is my order?")
    tenant = gateway.admin(f"api/entry?key={key}").json()["tenant"]
    page = open_page(gateway)
    show_entries(page)
    count = page.locator("#entry-count")
    for words, found in (
        (key[:5], "0 entries."),
        (key[:10], "1 entry."),
        (tenant[-5:], "0 entries."),
        (tenant, "1 entry."),
    ):
        search(page, words)
        expect(count).to_have_text(found)

    held = []
    page.route("**/entries?*offset=0", lambda route: route.fulfill(json={"entries": [], "next": 4000}))
    page.route("**/entries?*offset=4000", lambda route: held.append(route))
    search(page, "order")
    expect(count).to_have_text("Searching… 0 found in the first 4,000.")
    wait_for(lambda: count.inner_text() and held)[0].fulfill(json=gateway.admin("api/entries?q=order").json())
    expect(count).to_have_text("1 entry.")


def test_prompts_from_one_template_show_where_they_differ(open_page, gateway):
    rules = "You work for a bank. Read the ticket below, and name the team that should handle it. " * 6
    for topic in ("lost card", "late transfer"):
        store_answer(gateway, f"{rules} Ticket: {topic}. Answer in one word.")
        turns = [
            {"role": "system", "content": f"{rules} Topic: {topic}"},
            {"role": "user", "content": "Go on"},
        ]
        store_answer(gateway, "", messages=turns)
    previews = show_entries(open_page(gateway)).locator("td:first-child")
    expect(previews).to_contain_text(["late transfer", "late transfer", "lost card", "lost card"])
    assert all(len(text) < 130 for text in previews.all_inner_texts())
