import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateway import ADMIN_TOKEN, PATIENCE

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Opens a gateway's dashboard. The test fails if a script throws, or anything else is fetched."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(PATIENCE * 1000)

    def open_page(gateway, path=f"/rehit/#token={ADMIN_TOKEN}"):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "request", lambda sent: sent.url.startswith(f"{gateway.url}/rehit") or faults.append(sent.url)
        )
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.goto(gateway.url + path)
        return page

    yield open_page
    context.close()
    assert not faults
