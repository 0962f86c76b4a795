"""Headless Chromium. Run this file to take the README's picture again."""

import shutil
import tempfile
from contextlib import contextmanager
from os import geteuid
from pathlib import Path

from refengine.cli import main

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")

_QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


@contextmanager
def chromium():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _QUIET.split() + ["--no-sandbox"] * (geteuid() == 0):  # root cannot have one
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


def resize(browser, width, height=900):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        main(["explain", "context-shift", "--html", f"{folder}/page.html"])
        resize(browser, 900)
        browser.get(f"file://{folder}/page.html#3")
        shown = browser.find_element("css selector", "article:not([hidden]) section:not([hidden])")
        browser.execute_script("arguments[0].style.padding = '1em'", shown)
        shown.screenshot(str(Path(__file__).parents[2] / "docs/context-shift.png"))
