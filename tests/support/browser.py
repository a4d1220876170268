"""Opens pages in a real Chromium, without a network."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def chromium():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium on the PATH, or named by $CHROMIUM")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@contextlib.contextmanager
def opened(browser, path):
    """The page may not fail, complain, open a dialog or ask for another file."""
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        page, faults, requests = context.new_page(), [], []
        for event in "pageerror", "console", "dialog":
            page.on(event, lambda fault: faults.append(str(fault)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("[aria-busy]", state="detached")
        yield page
        assert (faults, requests) == ([], [path.as_uri()])
