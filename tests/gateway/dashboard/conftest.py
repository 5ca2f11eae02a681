import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.dashboard.steps import SEMANTIC
from tests.support.gateway import ADMIN_TOKEN, PATIENCE, Gateway
from tests.support.provider import Provider

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


CONFIG = """
[prices]
m = {input = 10000, output = 0}

[[groups]]
name = "support"
members = ["env:SUPPORT_KEY"]
"""


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    with Provider() as provider:
        flags = "--upstream", provider.url, *SEMANTIC
        folder, env = tmp_path_factory.mktemp("dashboard"), {"SUPPORT_KEY": "sk-support"}
        with Gateway(folder, *flags, config=CONFIG, env=env) as gateway:
            yield gateway, provider


@pytest.fixture
def provider(shared):
    shared[1].reset()
    return shared[1]


@pytest.fixture
def gateway(shared, provider):
    """One gateway serves the whole folder. Each test gets it with no entries, and with earlier counts."""
    shared[0].purge(all=True)
    return shared[0]


@pytest.fixture(scope="module")  # Playwright holds this thread's event loop for as long as it runs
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
