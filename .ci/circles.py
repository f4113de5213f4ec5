"""Fails if source files of a crate import each other in a circle.

An import counts as one of the file that defines the name, whichever module passes it on.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USE = re.compile(r"^ *(pub\S* )?use ([^;]*);", re.M)

Name = tuple[str, ...]


def leaves(tree: str) -> Iterator[list[str]]:
    """`a::{b, c::d}` has `a::b` and `a::c::d`."""
    open_groups: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\w+ as \w+|\w+|[{},]", tree + ","):
        if token == "{":
            open_groups.append(open_groups[-1] + path)
        elif token not in ",}":
            path.append(token)
            continue
        elif path:
            yield open_groups[-1] + path
        if token == "}":
            open_groups.pop()
        path = []


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[Name, Path] = {}
        self.code: dict[Name, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("lib", "mod") else parts
            self.files[module] = file.relative_to(ROOT)
            code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            self.code[module] = re.sub(r"(?m)^ *//.*", "", code)

    def imports(self, module: Name, with_exports: bool) -> dict[str, list[str]]:
        trees = [tree for pub, tree in USE.findall(self.code[module]) if with_exports or not pub]
        paths = [
            path[:-1] if path[-1] == "self" else path for tree in trees for path in leaves(tree)
        ]
        return {it[-1].split()[-1]: [*it[:-1], it[-1].split()[0]] for it in paths}

    def definer(self, module: Name, path: list[str]) -> Name | None:
        """The module that defines what `path` names in `module`, if that is of this crate."""
        for place, word in enumerate(path):
            if word in ("crate", "self", "super"):
                module = {"crate": (), "self": module, "super": module[:-1]}[word]
            elif (*module, word) in self.files:
                module = (*module, word)
            elif (imported := self.imports(module, True).get(word)) and imported[0] != word:
                return self.definer(module, imported + path[place + 1 :])
            else:
                return module if place else None
        return None

    def uses(self, module: Name) -> Iterator[tuple[Name, str]]:
        spelled_out = re.findall(r"(?<![\w:$])[a-z_]+(?:::\w+)+", USE.sub("", self.code[module]))
        paths = [*self.imports(module, False).values(), *(it.split("::") for it in spelled_out)]
        for path in paths:
            if (other := self.definer(module, path)) not in (None, module):
                yield other or (), path[-1]


def main() -> int:
    status = 0
    for source in sorted(ROOT.glob("crates/*/src")):
        crate = Crate(source)
        graph = {it: {other for other, _ in crate.uses(it)} for it in crate.files}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            circle = " imports ".join(str(crate.files[it]) for it in reversed(error.args[1]))
            print(circle, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
