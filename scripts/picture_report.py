"""Takes docs/report.png of the report that `make demo` writes."""

from pathlib import Path

from tests.support import browser

if __name__ == "__main__":
    with (
        browser.chromium() as running,
        browser.opened(running, Path("build/demo/report.html").absolute()) as page,
    ):
        page.set_viewport_size({"width": 1200, "height": 1180})
        page.fill("#search", "pw_0/norm/mul_1")
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path="docs/report.png")
