import shutil

import pytest

from tests.helpers.processes import require


@pytest.fixture
def browser():
    """Playwright keeps an event loop running, so it must end before another test starts its own."""
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    require(path, "needs Chromium on the PATH")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as chromium:
        yield chromium
