"""Check the page at / in headless Chromium, on servers of a small real chat model that this starts.

usage: page.py VERBATIM MODEL [--only PART] [--pictures FOLDER]      (needs playwright, and chromium on PATH)
"""

import argparse
import base64
import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from loopback import CHAT, serving
from page_proxy import Proxy, Script, answer, hang_up, stream
from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, expect, sync_playwright

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
KEY = "a-key-for-the-page"
CONTEXT = 256
LARGEST_SEED = str(2**64 - 1)
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
STORY = "Tell a long story about a river."
# No name resolves, so nothing can leave this machine.
CHROMIUM_FLAGS = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@dataclass
class Setting:
    """What all checks share. The `other` server has other weights, and wants a key. `vision` is of a tiny model."""

    verbatim: str
    url: str
    other: str
    other_pid: int
    vision: str
    pictures: Path | None


@dataclass
class Visit:
    """A fresh browser profile, with the page open through a proxy."""

    setting: Setting
    page: Page
    proxy: Proxy

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True).last

    def last(self, part: str) -> Locator:
        return self.page.locator(".turn").last.locator(part)

    def set(self, **fields: object) -> None:
        for name, value in fields.items():
            self.page.fill(f"#{name}", str(value))

    def send(self, question: str) -> None:
        self.set(question=question)
        self.page.click("#send")

    def settle(self) -> None:
        expect(self.page.locator("#send")).to_be_enabled()

    def ask(self, question: str) -> None:
        self.send(question)
        self.settle()

    def press(self, name: str) -> None:
        self.button(name).click()
        self.settle()

    def use_key(self, key: str) -> None:
        self.set(key=key)
        self.button("Use key").click()

    def expect_health(self, text: str) -> None:
        expect(self.page.locator("#health")).to_have_text(text)

    def clipboard(self) -> str:
        return str(self.page.evaluate("navigator.clipboard.readText()"))

    def history(self) -> list[str]:
        return [message["content"] for message in self.proxy.chats[-1]["messages"]]

    def picture(self, name: str) -> None:
        if self.setting.pictures:
            self.page.screenshot(path=self.setting.pictures / f"{name}.png")


def endless() -> Iterator[str]:
    return itertools.repeat("word ")


def a_reply_is_drafted_and_equals_its_plain_cold_rerun(visit: Visit) -> None:
    visit.set(temperature=0, limit=64)
    visit.press("Edit some code")
    visit.press("Rerun plain and cold")
    expect(visit.last(".verdict")).to_contain_text("Identical")
    served, plain = (row.locator("td").all_inner_texts() for row in visit.last(".runs tbody tr").all())
    assert served[0] == plain[0] and plain[3].startswith("0 of") and plain[4].startswith("0 of"), (served, plain)
    visit.picture("rerun")
    visit.press("Show drafts")
    assert visit.last(".tokens .raw mark").count() > 0, "no token is marked as drafted"


def a_reload_and_a_new_chat_lose_nothing(visit: Visit) -> None:
    page = visit.page
    visit.set(seed=7, limit=8)
    visit.ask("Name a river.")
    reply = visit.last(".text").inner_text()
    visit.set(question="half a thought")
    page.reload()
    expect(visit.last(".text")).to_have_text(reply)
    expect(page.locator("#seed")).to_have_value("7")
    visit.press("New chat")
    expect(page.locator(".turn")).to_have_count(0)
    expect(page.locator("#question")).to_have_value("half a thought")

    visit.proxy.scripts[CHAT] = stream(endless(), 50)
    visit.send("Name a hill.")
    expect(visit.last(".text")).to_contain_text("word " * 70)
    page.reload()
    expect(visit.last(".text")).to_contain_text("word word")
    expect(page.locator("#chats li :first-child")).to_have_text(["Name a hill.", "Name a river."])
    visit.button("Name a river.").click()
    expect(visit.last(".text")).to_have_text(reply)
    page.once("dialog", lambda dialog: dialog.accept())
    visit.button("Delete Name a hill.").click()
    expect(page.locator("#chats li")).to_have_count(1)


def markdown_is_rendered_and_runs_and_fetches_nothing(visit: Visit) -> None:
    beacon, code = f"{visit.proxy.url}/beacon", 'if a < b:\n    print("&amp;")'
    text = (
        f"# Title\n\n3. **one**\n4. `two`\n\n```python\n{code}\n```\n\n| a | b |\n|--|--:|\n| 1 | 2 |\n\n- [x] done\n\n"
        f"![<i>chart</i>]({beacon}) [link]({beacon}) [script](javascript:document.title=1) [later][1]\n\n{MARKUP}\n\n"
        f'<link rel="prefetch" href="/beacon"><style>@import "/beacon";</style>\n\n[1]: {beacon}'
    )
    visit.proxy.scripts[CHAT] = stream(text)
    visit.ask(MARKUP)
    expect(visit.last(".question")).to_have_text(MARKUP)
    expect(visit.last(".text")).to_contain_text(MARKUP)
    expect(visit.last(".text ol[start='3'] li")).to_have_text(["one", "two"])
    expect(visit.last(".text td")).to_have_text(["1", "2"])
    expect(visit.last(".text a[href]")).to_have_text(["Image: <i>chart</i>", "link", "later"])
    assert visit.page.locator("body :is(img, b, i, link, style, script)").count() == 0
    visit.last(".listing button").click()
    expect(visit.last(".listing button")).to_have_text("Copied")
    assert visit.clipboard() == code
    visit.button("Copy").click()
    expect(visit.last(".actions")).to_contain_text("Copied")
    assert visit.clipboard() == text
    assert "/beacon" not in visit.proxy.paths and visit.page.title() == "Verbatim"
    visit.picture("markdown")


def a_reply_has_its_seed_and_a_receipt_that_the_command_confirms(visit: Visit) -> None:
    visit.set(limit=8)
    visit.ask(STORY)
    assert (visit.proxy.chats[-1]["temperature"], visit.proxy.chats[-1]["top_p"]) == (0.7, 0.9)
    fresh, reply = visit.last(".seed").inner_text(), visit.last(".text").inner_text()
    visit.press("Ask again")
    assert visit.last(".seed").inner_text() != fresh and visit.history() == [STORY]
    visit.set(seed=fresh)
    visit.press("Ask again")
    expect(visit.last(".text")).to_have_text(reply)
    visit.press("Reply 3 of 3 ›")
    expect(visit.last(".seed")).to_have_text(fresh)

    visit.set(seed=LARGEST_SEED)
    visit.press("Ask again")
    expect(visit.last(".seed")).to_have_text(LARGEST_SEED)
    visit.press("Continue")
    with visit.page.expect_download() as download:
        visit.press("Save receipt")
    with tempfile.TemporaryDirectory() as folder:
        download.value.save_as(Path(folder) / download.value.suggested_filename)
        _, *arguments = visit.last(".command").inner_text().split()
        replay = subprocess.run([visit.setting.verbatim, *arguments, "--json"], cwd=folder, capture_output=True)
    assert replay.returncode == 0 and replay.stdout.count(b'"confirmed"') == 2, replay


def a_fast_stream_never_freezes_the_page(visit: Visit) -> None:
    """What freezes it is a render or a layout for each token. The pause depends on the machine, so it is only shown."""

    def layouts_so_far() -> float:
        metrics = tools.send("Performance.getMetrics")["metrics"]
        return float(next(metric["value"] for metric in metrics if metric["name"] == "LayoutCount"))

    tools = visit.page.context.new_cdp_session(visit.page)
    tools.send("Performance.enable")
    shapes = {
        "one paragraph": ["A", " **", "bold", "**", " word", " and", " `", "code", "`", ". "] * 400,
        "one list": ["- an", " item", " of", " it\n"] * 1000,
        "one listing": ["```\n"] + ["x", " =", " 1", "\n"] * 1000,
    }
    visit.page.evaluate("""() => {
        let before = performance.now();
        setInterval(() => {
            window.longest = Math.max(window.longest, performance.now() - before);
            before = performance.now();
        }, 5);
        new MutationObserver((changes) => {
            window.renders += changes.filter((it) => it.addedNodes.length && it.target.matches(".text")).length;
        }).observe(document.body, { childList: true, subtree: true });
    }""")
    for shape, tokens in shapes.items():
        visit.press("New chat")
        visit.proxy.scripts[CHAT] = stream([*tokens, "END"])
        visit.page.evaluate("window.longest = window.renders = 0")
        layouts_before = layouts_so_far()
        visit.ask("Go on.")
        expect(visit.last(".text")).to_contain_text("END")
        longest, renders = visit.page.evaluate("[window.longest, window.renders]")
        layouts = layouts_so_far() - layouts_before
        print(f"  4,000 tokens at 2,000 a second, as {shape}: {renders} renders, {layouts:.0f} layouts", end="")
        print(f", and a longest pause of {longest:.0f} ms")
        assert 0 < renders <= len(tokens) / 4 and 0 < layouts <= len(tokens) / 4


def a_failure_is_a_plain_sentence_with_the_text_kept(visit: Visit) -> None:
    visit.set(limit=4)
    failures: list[Script] = [hang_up, answer(502, "text/html", "<html><h1>Bad Gateway</h1></html>")]
    for script in failures:
        visit.proxy.scripts["*"] = script
        visit.ask(STORY)
        expect(visit.last(".notice")).to_contain_text("The server is not responding")
        expect(visit.page.locator("#question")).to_have_value(STORY)
        visit.picture("failure")
        visit.proxy.scripts.clear()
        visit.press("Retry")
        expect(visit.last(".seed")).to_be_visible()
        expect(visit.page.locator("#question")).to_have_value("")
    assert len(visit.history()) == 3
    visit.proxy.scripts[CHAT] = stream(["Half"], is_whole=False)
    visit.ask("More.")
    expect(visit.last(".notice")).to_contain_text("The connection closed")
    expect(visit.last(".text")).to_have_text("Half")


def a_key_is_asked_for_once(visit: Visit) -> None:
    visit.proxy.upstream = visit.setting.other
    visit.page.reload()
    visit.expect_health("Needs a key")
    refusals = visit.proxy.statuses.count(401)
    visit.page.wait_for_timeout(2500)
    assert visit.proxy.statuses.count(401) == refusals
    visit.use_key("wrong")
    expect(visit.page.locator("#access")).to_contain_text("refused")
    visit.picture("key")
    visit.use_key(KEY)
    visit.expect_health("Serving")
    visit.page.reload()
    visit.set(limit=2)
    visit.ask(STORY)
    expect(visit.last(".seed")).to_be_visible()
    assert KEY not in visit.page.evaluate("JSON.stringify(localStorage)")


def a_limit_gives_a_notice_and_a_way_on(visit: Visit) -> None:
    visit.set(temperature=0, limit=6)
    visit.ask(STORY)
    expect(visit.last(".notice")).to_contain_text("cut off at the limit of 6 tokens")
    start = visit.last(".text").inner_text()
    visit.press("Continue")
    expect(visit.last(".text")).to_have_text(re.compile(f"^{re.escape(start)}.+", re.DOTALL))
    visit.press("Rerun plain and cold")
    expect(visit.last(".verdict")).to_contain_text("Identical: all 12 tokens")

    # The first of these leaves room for a few tokens, and the second for none.
    visit.set(limit="")
    used = int(visit.last(".runs td").last.inner_text().split()[-1]) + 6
    visit.ask("river " * (CONTEXT - used - 24) + STORY)
    expect(visit.last(".notice")).to_contain_text(f"filled the context of {CONTEXT} tokens")
    visit.set(limit=2)
    visit.ask("And then?")
    expect(visit.last(".notice")).to_contain_text("too long for the model's context")
    visit.picture("context")
    visit.press("Ask without the oldest turns")
    expect(visit.last(".seed")).to_be_visible()
    assert STORY not in visit.history()


def a_rerun_on_other_weights_says_so(visit: Visit) -> None:
    visit.set(limit=4)
    visit.ask(STORY)
    visit.proxy.upstream = visit.setting.other
    visit.use_key(KEY)
    visit.press("Rerun plain and cold")
    expect(visit.last(".verdict")).to_contain_text("The model has changed")


def stop_always_stops_and_the_turn_stays(visit: Visit) -> None:
    def stopped_by(stop: Callable[[], None]) -> None:
        visit.proxy.hung_up.clear()
        stop()
        visit.settle()
        assert visit.proxy.hung_up.wait(10), "the request goes on"

    visit.proxy.scripts[CHAT] = stream(endless(), 200)
    stops: list[Callable[[], None]] = [visit.button("Stop").click, lambda: visit.page.keyboard.press("Escape")]
    for stop in stops:
        visit.set(seed="")
        visit.send("Go on.")
        expect(visit.last(".text")).to_contain_text("word word")
        visit.set(limit="", temperature="", seed="not a seed")
        stopped_by(stop)
        expect(visit.last(".notice")).to_contain_text("Stopped")
    visit.proxy.scripts.clear()
    visit.set(seed="", limit=2)
    visit.ask(STORY)
    assert [text[:6] for text in visit.history()[:4]] == ["Go on.", "word w"] * 2

    visit.proxy.scripts[CHAT] = stream(endless(), 200)
    visit.button("Rerun plain and cold").click()
    expect(visit.last(".verdict")).to_have_text(re.compile("Rerunning: [1-9]"))
    stopped_by(visit.button("Stop").click)
    expect(visit.last(".verdict")).to_be_hidden()


def a_double_click_and_an_example_lose_nothing(visit: Visit) -> None:
    visit.proxy.scripts[CHAT] = stream(["word "] * 20 + ["END"], 40)
    visit.set(question="my draft")
    visit.press("Write JSON")
    expect(visit.page.locator("#question")).to_have_value("my draft")
    visit.page.dblclick("#send", delay=60)
    expect(visit.last(".question")).to_have_text("my draft")
    expect(visit.last(".text")).to_contain_text("END")
    assert len(visit.proxy.chats) == 2


def the_charts_show_the_last_minute(visit: Visit) -> None:
    def totals(part: int, whole: int) -> None:
        parts = {"prefix_cache_hits": part, "spec_decode_num_accepted_tokens": part}
        wholes = {"prefix_cache_queries": whole, "spec_decode_num_draft_tokens": whole}
        lines = [f"vllm:{name}_total{{}} {value}\n" for name, value in (parts | wholes).items()]
        visit.proxy.scripts["/metrics"] = answer(200, "text/plain", "".join(lines))

    shares = visit.page.locator("figure:nth-last-child(-n + 2) strong")
    totals(9000, 10_000)
    visit.page.clock.install()
    visit.page.reload()
    expect(shares).to_have_text(["–", "–"])
    totals(9025, 10_100)
    expect(shares).to_have_text(["25%", "25%"])
    visit.page.clock.fast_forward(61_000)
    expect(shares).to_have_text(["–", "–"])
    totals(9075, 10_200)
    expect(shares).to_have_text(["50%", "50%"])


def a_phone_has_a_layout_of_its_own(visit: Visit) -> None:
    page = visit.page
    faults = """() => [...document.querySelectorAll("button, input, textarea, .runs td, .reply, figure")]
        .filter((element) => element.checkVisibility())
        .filter((element) => {
            const { left, right, width, height } = element.getBoundingClientRect();
            const isSmall = element.matches("button, input, textarea") && Math.min(width, height) < 44;
            const isClipped = element.matches("td, .reply") && element.scrollWidth > element.clientWidth;
            return left < 0 || right > innerWidth || isSmall || isClipped;
        })
        .map((element) => element.outerHTML.slice(0, 80))"""
    visit.proxy.scripts[CHAT] = stream(["Like this:\n```\n", "a_long_line = 1; " * 12, "\n```\n", "x" * 90])
    visit.ask(STORY)
    for width, height in (390, 844), (844, 390):
        page.set_viewport_size({"width": width, "height": height})
        visit.set(question="one line")
        short = page.locator("#question").evaluate("box => box.clientHeight")
        visit.picture(f"phone-{width}")
        visit.set(question="one\ntwo\nthree\nfour")
        assert page.locator("#question").evaluate("box => box.clientHeight") > 2 * short
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        for opener, content in ("Settings", "#seed"), ("Chats", "#chats li"), ("Server", "figure"):
            expect(page.locator(content).first).to_be_hidden()
            visit.button(opener).click()
            expect(page.locator(content).first).to_be_in_viewport(ratio=1)
            visit.picture(f"phone-{width}-{opener}")
            assert not page.evaluate(faults), page.evaluate(faults)
            visit.button(opener).click()
        assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")


def images_come_by_paste_drop_or_file_and_stay_with_their_question(visit: Visit) -> None:
    def hand_over(event: str, name: str, kind: str) -> None:
        script = """([event, name, type, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name, { type }));
            const Kind = event === "paste" ? ClipboardEvent : DragEvent;
            const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
            return document.activeElement.dispatchEvent(new Kind(event, options));
        }"""
        assert not page.evaluate(script, [event, name, kind, list((files / name).read_bytes())]), "left to the browser"

    page, files, attached = visit.page, TESTDATA / "images/files", visit.page.locator("#attached img")
    hand_over("drop", "rgb.png", "image/png")
    expect(page.locator("#unattached")).to_have_text("This model takes text only.")
    expect(page.locator("#attach")).to_be_hidden()

    page.goto(visit.setting.vision)
    with page.expect_file_chooser() as chooser:
        visit.button("Add image").click()
    chooser.value.set_files([files / "exif-6.jpg", files / "grey.png"])
    expect(attached).to_have_count(2)
    visit.button("Remove grey.png").click()
    hand_over("paste", "rgb.png", "image/png")
    hand_over("drop", "lossy.webp", "image/webp")
    hand_over("drop", "rgb.png", "image/heic")
    expect(page.locator("#unattached")).to_have_text("rgb.png is not a PNG, JPEG, WebP or GIF.")
    expect(attached).to_have_count(3)
    visit.picture("attached")
    visit.set(limit=4)
    visit.ask("")
    expect(attached).to_have_count(0)

    page.reload()
    expect(visit.last(".images img")).to_have_count(3)
    with page.expect_request(f"**{CHAT}") as sent:
        visit.ask("Which is upright?")
    parts = (sent.value.post_data_json or {})["messages"][0]["content"]
    sent_files = [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in parts[:-1]]
    assert sent_files == [(files / name).read_bytes() for name in ["exif-6.jpg", "rgb.png", "lossy.webp"]]
    visit.press("Rerun plain and cold")
    expect(visit.last(".verdict")).to_contain_text("Identical")

    # An image that is refused comes back with its question, and is not sent with the next.
    page.set_input_files("#chooser", {"name": "cut.png", "mimeType": "image/png", "buffer": sent_files[1][:60]})
    expect(attached).to_have_count(1)
    visit.ask("And this?")
    expect(visit.last(".notice")).to_contain_text("the PNG is damaged")
    visit.picture("images")
    visit.button("Remove cut.png").click()
    visit.press("Send")
    expect(visit.last(".seed")).to_be_visible()


def a_suspended_or_dead_server_is_not_responding(visit: Visit) -> None:
    """It ends the other server, so it comes last."""
    visit.page.goto(visit.setting.other)
    visit.use_key(KEY)
    visit.expect_health("Serving")
    for sent, health in (
        (signal.SIGSTOP, "Not responding"),
        (signal.SIGCONT, "Serving"),
        (signal.SIGKILL, "Not responding"),
    ):
        os.kill(visit.setting.other_pid, sent)
        visit.expect_health(health)
        expect(visit.page.locator("figure").first).to_have_css(
            "filter", "none" if health == "Serving" else "grayscale(1)"
        )


CHECKS = [
    a_reply_is_drafted_and_equals_its_plain_cold_rerun,
    a_reload_and_a_new_chat_lose_nothing,
    markdown_is_rendered_and_runs_and_fetches_nothing,
    a_reply_has_its_seed_and_a_receipt_that_the_command_confirms,
    a_fast_stream_never_freezes_the_page,
    a_failure_is_a_plain_sentence_with_the_text_kept,
    a_key_is_asked_for_once,
    a_limit_gives_a_notice_and_a_way_on,
    a_rerun_on_other_weights_says_so,
    stop_always_stops_and_the_turn_stays,
    a_double_click_and_an_example_lose_nothing,
    the_charts_show_the_last_minute,
    a_phone_has_a_layout_of_its_own,
    images_come_by_paste_drop_or_file_and_stay_with_their_question,
    a_suspended_or_dead_server_is_not_responding,
]


def is_fault(line: ConsoleMessage) -> bool:
    """The browser itself reports each refusal and each lost connection."""
    return line.type in ("error", "warning") and "Failed to load" not in line.text


def passes(check: Callable[[Visit], None], browser: Browser, setting: Setting) -> bool:
    began, problems = time.monotonic(), list[str]()
    context = browser.new_context(viewport={"width": 1280, "height": 840})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    with context, Proxy(setting.url) as proxy:
        page, own = context.new_page(), (f"{proxy.url}/", f"{setting.other}/", f"{setting.vision}/", "data:")
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: problems.append(line.text) if is_fault(line) else None)
        page.on("request", lambda request: None if request.url.startswith(own) else problems.append(request.url))
        visit = Visit(setting, page, proxy)
        try:
            page.goto(proxy.url)
            visit.expect_health("Serving")
            check(visit)
        except Exception:
            problems.append(traceback.format_exc())
            visit.picture(f"failed-{check.__name__}")
        proxy.shutdown()
    print("FAILED" if problems else "ok", check.__name__, f"({time.monotonic() - began:.1f} s)", *problems, flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verbatim", type=os.path.abspath)
    parser.add_argument("model")
    parser.add_argument("--only", default="", help="a pattern for the checks' names")
    parser.add_argument("--pictures", type=Path, help="a folder for screenshots")
    args = parser.parse_args()
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        raise SystemExit("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    serve = [args.verbatim, "serve", args.model, "--backend", "cpu", "--port", "0", "--context", str(CONTEXT)]
    with contextlib.ExitStack() as stack:
        url, _ = stack.enter_context(serving(serve))
        other, other_pid = stack.enter_context(serving([*serve, "--bits", "8", "--api-key", KEY]))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for part in "vision/qwen3_5_vl", "vision-text/tokenizer", "vision-text/qwen3_5_vl":
            shutil.copytree(TESTDATA / part, folder, dirs_exist_ok=True)
        vision, _ = stack.enter_context(serving([args.verbatim, "serve", folder, "--backend", "cpu", "--port", "0"]))
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        setting = Setting(args.verbatim, url, other, other_pid, vision, args.pictures)
        results = [passes(check, browser, setting) for check in CHECKS if re.search(args.only, check.__name__)]
    if not results or not all(results):
        raise SystemExit("the page does not work")


if __name__ == "__main__":
    main()
