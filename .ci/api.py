"""Compares the crate's public API, as `cargo doc` has written it, with that of the last release.

`api.py DOCS` prints what is gone or has changed, and fails if anything has. `api.py DOCS --list`
prints the listing, which becomes `api.txt` at a release. It reads the pages because they alone
follow a name into the crate that defines it.
"""

import html
import re
import sys
from pathlib import Path

KINDS = "method|tymethod|variant|structfield|associatedconstant|impl"


def parameters(signature: str) -> str:
    """Their number, after `async` where the function is."""
    text = html.unescape(re.sub(r"<[^>]*>", "", signature)).split("fn ", 1)
    rest = re.sub(r"^\w+", "", text[1]).replace("->", "")
    depth, commas, inside = 0, 0, ""
    for char in rest[rest.index("(") :] if rest[0] == "(" else rest[rest.index(">(") + 1 :]:
        depth += (char in "(<[") - (char in ")>]")
        if depth == 0:
            break
        commas += depth == 1 and char == ","
        inside += char.strip()
    count = commas + (inside != "(" and not inside.endswith(","))
    return f"{'async' if 'async' in text[0] else ''}({count})"


def members(page: str) -> set[str]:
    own = page.split('id="blanket-implementations"')[0]
    inherent = re.split(r'id="(?:trait-implementations|implementors|deref-methods)', own)[0]
    found = {"impl-" + it for it in re.findall(r'id="impl-([^"]+-for-[^"]+)"', own)}
    for kind, name, rest in re.findall(
        rf'id="({KINDS})\.(\w+)"(.*?)</(?:h[34]|code)>', inherent, re.S
    ):
        found.add(f"{kind}.{name}{parameters(rest) if 'method' in kind else ''}")
    head = re.search(r'class="rust item-decl">(.*?)</pre>', page, re.S)
    if head and re.match(r"(?s)(?!.*(non_exhaustive|private fields)).*pub (enum|struct)", head[1]):
        found.add("exhaustive")
    return found


def listing(docs: Path) -> dict[str, set[str]]:
    names = re.findall(r'<li><a href="([^"]+)\.html">', (docs / "all.html").read_text())
    return {name: members((docs / f"{name}.html").read_text()) for name in sorted(names)}


def main(docs: str, *flags: str) -> int:
    now = listing(Path(docs))
    if flags:
        print("\n".join(" ".join([name, *sorted(found)]) for name, found in now.items()))
        return 0
    problems = []
    for name, *released in map(str.split, Path(__file__).with_name("api.txt").open()):
        problems += [f"{name} is gone"] * (name not in now)
        lost, new = set(released) - now.get(name, set()), now.get(name, set()) - set(released)
        # A trait's method may gain a default.
        problems += [f"{name} has lost {it}" for it in lost if it.removeprefix("ty") not in new]
        binding = ("tymethod", "variant", "structfield") if "exhaustive" in released else "tymethod"
        problems += [f"{name} now demands {it}" for it in new if it.startswith(binding)]
    print("\n".join(problems), file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
