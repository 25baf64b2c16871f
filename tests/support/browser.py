"""Opens a page in Chromium, and checks what every page of clefkit must do."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

MARKUP = "<img src=x onerror=\"document.title='ran'\"> & $\\nope^$"
WIDTHS = (1280, 360)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def shown(browser, file, width):
    """The page loads nothing else, fits the window, shows its pictures, and has no dead link."""
    page = browser.new_page(viewport={"width": width, "height": 800})
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    address = Path(file).resolve().as_uri()
    page.goto(address)
    for closed in page.locator("details:not([open]) summary").element_handles():
        closed.click()
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert complaints == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate("Promise.all([...document.images].map(one => one.decode()))")
    assert set(page.evaluate("[...document.images].map(one => one.naturalWidth > 0)")) == {True}
    found = "[...document.links].map(one => document.querySelectorAll(one.hash).length)"
    assert set(page.evaluate(found)) == {1}
    yield page
    page.close()
