"""Opens pages in a real Chromium, without a network."""

import contextlib
import json
import os
import shutil
from collections import defaultdict

import pytest
from playwright.sync_api import sync_playwright

from tests.support.shell import graphwright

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


def labels(page, side):
    """The first lines of the boxes within the scope that a pane shows."""
    return page.locator(f"#{side} .box:not(.outside) text:not(.quiet)").all_text_contents()


def details(page):
    return " ".join(page.inner_text("#details").split())


def answer(page, query):
    page.fill("#search", query)
    return details(page)


def follow_advice(page, source, flags, output):
    """Follows all advice that the page has for any node, and returns how much there was.

    The rule that each piece names must then fire, and the output must change.
    """
    stated = page.evaluate("everything.flatMap((node) => node.reasons)")
    rules = defaultdict(set)
    for _, rule, more, less in stated:
        rules[more, less].add(rule)
    rules.pop(("", ""), None)
    other, report = output.with_name(f"other{output.suffix}"), output.with_name("other.json")
    for (more, less), names in rules.items():
        changed = [*(flag for flag in flags if flag not in less.split()), *more.split()]
        assert not graphwright("optimize", source, "-o", other, *changed, "--report", report).status
        assert names <= {r for p in json.loads(report.read_text())["passes"] for r in p["rules"]}
        assert graph_bytes(other) != graph_bytes(output)
    return len(rules)


def graph_bytes(path):
    return (path if path.is_file() else path / "saved_model.pb").read_bytes()


@contextlib.contextmanager
def opened(browser, path, fragment="", width=1400):
    """The page may not fail, complain, open a dialog or ask for another file."""
    with browser.new_context(offline=True, viewport={"width": width, "height": 900}) as context:
        page, faults, requests = context.new_page(), [], []
        for event in "pageerror", "console", "dialog":
            page.on(event, lambda fault: faults.append(str(fault)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri() + fragment)
        page.wait_for_selector("[aria-busy]", state="detached")
        yield page
        assert (faults, set(requests)) == ([], {path.as_uri()})
