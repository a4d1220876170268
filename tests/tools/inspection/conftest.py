import pytest

from tests.support import browser as browsers


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as running:
        yield running
