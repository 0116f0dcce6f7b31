"""Check the manual's links: each leads to a file and a heading, and each page can be reached from the README.

Pages that code and scripts name, as `docs/PAGE.md`, must exist too. Addresses on the web are not fetched.
"""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = (".rs", ".cu", ".cuh", ".wgsl", ".js", ".py", ".sh", ".toml", ".txt", ".yml", ".ci/run")


def prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them. A heading that is repeated gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def links(file: Path) -> Iterator[tuple[Path, str]]:
    """Each target, with its anchor or an empty one."""
    if file.suffix == ".md":
        folder, found = file.parent, re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`]*`", "", prose(file)))
    else:
        folder, found = ROOT, re.findall(r"\bdocs/[a-z-]+\.md(?:#[\w-]+)?", file.read_text("utf-8", "replace"))
    for link in found:
        path, _, anchor = link.partition("#")
        yield (folder / path).resolve() if path else file, anchor


def main() -> None:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", ":!testdata"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    targets = {ROOT / name: list(links(ROOT / name)) for name in names if name.endswith((".md", *SOURCES))}
    faults = []
    for file, found in targets.items():
        for target, anchor in found:
            if not target.exists():
                faults.append(f"{file}: there is no {target}")
            elif anchor and anchor not in anchors(target):
                faults.append(f"{file}: {target.name} has no heading #{anchor}")

    reached = [ROOT / "README.md"]
    for page in reached:
        reached.extend({target for target, _ in targets.get(page, [])}.difference(reached))
    faults += [f"{file}: no link leads here" for file in (ROOT / "docs").iterdir() if file not in reached]
    if faults:
        raise SystemExit("\n".join(faults))
    print(f"all {sum(map(len, targets.values()))} links lead somewhere")


if __name__ == "__main__":
    main()
