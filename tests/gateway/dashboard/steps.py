"""Steps that several of the dashboard's tests take."""

from tests.support.gateway import cache_status

SEMANTIC = ("--semantic", "--similarity", 0.7, "--audit-rate", 1, "--judge", "local")
EXACT = {"Rehit-Match": "exact"}
MARKUP = '<img src="x" onerror="alert(1)"><script>alert(2)</script><b>bold</b>'


def store_answer(gateway, text, headers=None, **fields):
    """Asks a question that no paraphrase may answer, and returns its entry's key."""
    return cache_status(gateway.ask(text, EXACT | (headers or {}), **fields))["key"]


def show_entries(page):
    page.get_by_role("link", name="Entries").click()
    return page.locator("#entry-rows tr")


def search(page, words):
    page.get_by_label("Search").fill(words)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def has_no_markup(page):
    return not page.locator(":is(main, dialog) :is(img[src=x], script, b)").count()
