"""Headless Chromium, from the programs on PATH. With both named, selenium downloads nothing."""

import json
import os
import shutil
import tempfile
from contextlib import contextmanager

from selenium.webdriver import Chrome, ChromeOptions, ChromeService

SCREEN = (1280, 800)
_FLAGS = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)  # fmt: skip


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextmanager
def chromium():
    if not is_installed():
        raise FileNotFoundError("chromium and chromedriver must be on PATH")
    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        for flag in (*_FLAGS, f"--user-data-dir={profile}", *as_root):
            options.add_argument(flag)
        with Chrome(options, ChromeService(shutil.which("chromedriver"))) as browser:
            browser.set_page_load_timeout(60)
            resize(browser, *SCREEN)
            browser.get("about:blank")
            yield browser


def resize(browser, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def visit(browser, page):
    """Gives what the console said, and what the page asked for besides itself."""
    for log in ("browser", "performance"):
        browser.get_log(log)
    address = page.resolve().as_uri()
    browser.get(address)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    asked.remove(address)  # Raises if requests are not being seen at all.
    return [entry["message"] for entry in browser.get_log("browser")], asked
