"""Takes docs/report.png of the report that `make demo` writes."""

from pathlib import Path

from tests.support import browser

if __name__ == "__main__":
    with (
        browser.chromium() as running,
        browser.opened(running, Path("build/demo/report.html").absolute()) as page,
    ):
        page.set_viewport_size({"width": 1200, "height": 880})
        page.fill("#search", "pw_0/conv")
        page.evaluate("scrollTo(0, 0)")
        details = page.locator("#details").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1200, "height": details["y"] + details["height"] + 12}
        page.screenshot(path="docs/report.png", full_page=True, clip=clip)
