"""Check the page at / in headless Chromium, against a small real chat model.

usage: page.py BASE_URL [--picture FILE]      (needs: pip install playwright, and chromium on PATH)
"""

import argparse
import shutil

from loopback import base_url
from playwright.sync_api import Page, expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def check(page: Page) -> None:
    expect(page.locator("#health")).to_have_text("serving")
    page.fill("#temperature", "0")
    page.fill("#limit", "96")
    page.fill("#question", f"Repeat this HTML exactly: {MARKUP}")
    page.press("#question", "Enter")
    expect(page.locator(".rerun")).to_be_visible()
    expect(page.locator(".question")).to_contain_text(MARKUP)
    expect(page.locator(".text")).to_contain_text("<")
    assert page.locator("#turns img, #turns b").count() == 0 and page.title() == "Verbatim"

    page.click("#clear")
    page.click("text=Edit some code")
    expect(page.locator(".rerun")).to_be_visible()
    assert page.locator(".text mark").count() > 0, "no token is marked as drafted"
    page.click(".rerun")
    expect(page.locator(".verdict")).to_contain_text("Identical")
    served, plain = (row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all())
    assert served[1] == plain[1] and plain[4].startswith("0 of") and plain[5].startswith("0 of"), (served, plain)
    expect(page.locator("figure strong").last).not_to_have_text("0%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    parser.add_argument("--picture")
    args = parser.parse_args()
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        raise SystemExit("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    problems: list[str] = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1200, "height": 840})
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: None if request.url.startswith(args.url) else problems.append(request.url))
        page.goto(args.url)
        check(page)
        if args.picture:
            page.screenshot(path=args.picture)
    assert not problems, problems
    print("the page works")


if __name__ == "__main__":
    main()
