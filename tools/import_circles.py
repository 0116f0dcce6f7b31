#!/usr/bin/env python3
"""Fails if files of a crate import each other in a circle.

usage: import_circles.py CRATE_FOLDER...

A file imports whatever it names through `crate::`, `super::`, `self::` or one of its own modules. A name that is
re-exported counts for the file that defines it. Comments and a file's unit tests are left out.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[Module]:
    """`a::{b, c::{d, e}}` as its three paths."""
    tree = re.sub(r"\s+", "", re.sub(r"\s+as\s+\w+", "", tree))
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        members = ",".join(group[1] + member for member in group[2].split(",") if member)
        tree = tree[: group.start()] + members + tree[group.end() :]
    return (tuple(path.split("::")) for path in tree.split(",") if path)


class Crate:
    def __init__(self, folder: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in sorted((folder / "src").rglob("*.rs")):
            parts = file.relative_to(folder / "src").with_suffix("").parts
            text = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0]
            self.code[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = re.sub(r"//.*", "", text)
        if not self.code:
            sys.exit(f"{folder} is not a crate")

    def used(self, module: Module, prefix: str = "") -> Iterator[Module]:
        for tree in re.findall(prefix + r"\buse ([^;]+);", self.code[module]):
            yield from expand(tree)

    def home(self, module: Module, path: Module) -> Module | None:
        """The file that defines what `path` means in `module`, if it is in this crate."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.code:
            return None
        for name in path:
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif name != "self":
                exported = (it for it in self.used(module, r"pub(?:\(\w+\))? ") if it[-1] == name)
                return next((self.home(module, it) for it in exported), module)
        return module

    def imports(self, module: Module) -> set[Module]:
        body = re.sub(r"\buse [^;]+;", "", self.code[module])
        inline = (tuple(path.split("::")) for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body))
        homes = (self.home(module, path) for path in [*self.used(module), *inline])
        return {home for home in homes if home is not None and home != module}


def main() -> None:
    circles = []
    for folder in sys.argv[1:] or sys.exit(__doc__):
        crate = Crate(Path(folder))
        try:
            TopologicalSorter({module: crate.imports(module) for module in crate.code}).prepare()
        except CycleError as error:
            names = ("::".join(module) or "lib" for module in reversed(error.args[1]))
            circles.append(f"{folder}: {' imports '.join(names)}")
    sys.exit("\n".join(circles) or 0)


if __name__ == "__main__":
    main()
