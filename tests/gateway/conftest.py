import os
import shutil
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.desk import model_script
from tests.support.model_server import ModelServer
from tests.support.probe import probe

expect.set_options(timeout=60_000)


@pytest.fixture
def model():
    with ModelServer(model_script) as server:
        yield server


@pytest.fixture
def p():
    return probe(mended=False)


@pytest.fixture
async def page():
    """It fails the test on any script error, broken policy, dialog, or request that leaves the gateway."""
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "install Chromium, or set CHROMIUM to its path"
    problems = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        page = await browser.new_page(viewport={"width": 1280, "height": 800}, locale="en-US")
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or problems.append(sent.url))
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
        yield page
        await browser.close()
    assert not problems


@pytest.fixture
def picture(page):
    async def take(name, full_page=True):
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=Path(folder, f"{name}.png"), full_page=full_page)

    return take
