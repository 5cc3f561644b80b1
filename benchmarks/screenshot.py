"""A picture of a page: python -m benchmarks.screenshot RUN/report.html report.png [--whole]

A name that ends in .pdf gets the page as it prints.
"""

import argparse
import base64
from pathlib import Path

from tests.report.browser import SCREEN, chromium, resize, visit


def take(browser, page, picture, *, whole=False):
    resize(browser, *SCREEN)
    visit(browser, page)
    if picture.suffix == ".pdf":
        picture.write_bytes(base64.b64decode(browser.print_page()))
        return
    if whole:
        resize(browser, SCREEN[0], browser.execute_script("return document.documentElement.scrollHeight"))
    picture.write_bytes(browser.get_screenshot_as_png())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--whole", action="store_true", help="the whole page, and not only its first screen")
    options = parser.parse_args()
    with chromium() as browser:
        take(browser, options.page, options.picture, whole=options.whole)


if __name__ == "__main__":
    main()
