"""Run the manual's examples on the CPU, and compare what they print with what the pages show.

usage: examples.py VERBATIM [PAGE...]      (needs curl, jq, openai, anthropic and the Python package)

Each page's `sh` and `python` blocks run in order, in a scratch folder. A `text` or `json` block straight after one is
its standard output, in which `…` stands for any text and white space does not count. A block that is only `verbatim
serve` and its flags starts a server on a free port, which takes the place of 8080 until the next such block.

A block after the line `<!-- not run: REASON -->` is left out, but `verbatim` must still know its commands and flags.
"""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loopback import serving

ROOT = Path(__file__).resolve().parents[2]
# What the examples take from a clone.
FROM_THE_CLONE = ["benchmarks", "testdata", "LICENSE-APACHE"]
EXAMPLE = re.compile(
    r"^(?P<excuse><!-- not run: .+ -->\n)?```(?P<language>sh|python)\n(?P<code>(?s:.*?))^```\n"
    r"(?:\n```(?:text|json)\n(?P<output>(?s:.*?))^```\n)?",
    re.MULTILINE,
)


@dataclass
class Example:
    place: str
    language: str
    code: str
    output: str | None
    is_run: bool

    def commands(self) -> list[list[str]]:
        """The words of each line that begins with `verbatim`, up to any operator of the shell."""
        lines = re.findall(r"^verbatim [^|&<>\n]*", self.code.replace("\\\n", ""), re.MULTILINE)
        return [shlex.split(line, comments=True) for line in lines]


def examples(page: Path) -> Iterator[Example]:
    text = page.read_text(encoding="utf-8")
    for match in EXAMPLE.finditer(text):
        line = text.count("\n", 0, match.start("code"))
        yield Example(f"{page.name}:{line}", match["language"], match["code"], match["output"], not match["excuse"])


def is_shown_by(printed: str, shown: str) -> bool:
    parts = (re.escape(part) for part in "".join(shown.split()).split("…"))
    return re.fullmatch(".*".join(parts), "".join(printed.split())) is not None


def fault_of(command: list[str], shown: str | None = None) -> str | None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600)
    if result.returncode != 0:
        return f"it exits with {result.returncode}:\n{result.stdout}{result.stderr}"
    if shown is not None and not is_shown_by(result.stdout, shown):
        return f"it prints:\n{result.stdout}"
    return None


def run_page(page: Path) -> Iterator[tuple[Example, str | None]]:
    """Each example, with its fault if it has one."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as server:
        for name in FROM_THE_CLONE:
            Path(name).symlink_to(ROOT / name)
        # Until a page starts a server, nothing may answer for it.
        url = "http://127.0.0.1:0"
        for example in examples(page):
            if not example.is_run:
                faults = (fault_of([*command, "--help"]) for command in example.commands())
                yield example, next(filter(None, faults), None)
            elif example.code.startswith("verbatim serve"):
                [command] = example.commands()
                server.close()
                url, _ = server.enter_context(serving([*command, "--port", "0"]))
                yield example, None
            else:
                code = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8080", url, example.code)
                runner = [sys.executable] if example.language == "python" else ["bash", "-euo", "pipefail"]
                yield example, fault_of([*runner, "-c", code], example.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verbatim", type=os.path.abspath, help="a binary named `verbatim`")
    parser.add_argument("pages", nargs="*", type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    os.environ["PATH"] = os.path.dirname(args.verbatim) + os.pathsep + os.environ["PATH"]
    # The pages show a CPU's replies. With no visible GPU, `--backend auto` takes the CPU.
    os.environ.update(CUDA_VISIBLE_DEVICES="", no_proxy="127.0.0.1")
    os.environ.pop("VERBATIM_API_KEY", None)
    ran, failed = 0, 0
    for page in args.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        began = time.monotonic()
        for example, fault in run_page(page):
            ran += example.is_run
            failed += fault is not None
            if fault:
                print(f"FAILED {example.place}: {fault}", flush=True)
            elif example.is_run:
                print(f"ok {example.place} ({time.monotonic() - began:.1f} s)", flush=True)
            began = time.monotonic()
    if failed or not ran:
        raise SystemExit(f"{failed} of the manual's examples failed, and {ran} ran")


if __name__ == "__main__":
    main()
