"""Real headless Chromium, which can resolve no name and so reach only loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.conftest import give_up

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        give_up("chromium is not installed")
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[rules])
        yield browser
        browser.close()


@contextmanager
def watched(browser, origin, **options):
    """A page that must throw nothing, open no dialog, and ask for nothing beyond `origin`."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(30_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        own = (origin, "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        yield page
        assert faults == []


def follow(page, text):
    page.get_by_role("link", name=text, exact=True).first.click()


def curves_of(page, title):
    """The y values that Plotly drew."""
    card = page.locator("section.card").filter(
        has=page.get_by_role("heading", name=title, exact=True)
    )
    card.scroll_into_view_if_needed()
    expect(card.locator("svg").first).to_be_attached()
    return card.locator(".plot").evaluate("node => node.data.map(trace => trace.y)")
