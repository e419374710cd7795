"""The page's HTML: its elements, and the file around them. Text that is not `Html` is escaped."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import importlib.util
import time
from collections.abc import Collection, Iterable, Sequence
from importlib import resources
from typing import NamedTuple

from ....callbacks.core.installation import needs_extra
from ...runs.formats import shortened

_LONGEST_CELL = 2000
_STATES = ("finished", "running", "stopped", "interrupted", "killed", "diverged", "failed")


class Html(str):
    """Text that is markup already. Whatever is made from it with `+` or `join` is text again."""


def joined(pieces: Iterable[str | None]) -> Html:
    return Html("".join(p if isinstance(p, Html) else html.escape(p) for p in pieces if p))


def tag(name: str, /, *children: str | None, **attributes: str | None) -> Html:
    """Return an element. `class_` stands for `class`, and `data_run` for `data-run`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{joined(children)}</{name}>")


def part(title: str, *cards: Html | None) -> Html | None:
    """Return a heading over the cards that there are, or None if there is none."""
    if not any(cards):
        return None
    return tag("section", tag("h2", title), tag("div", *cards, class_="cards"))


def card(title: str, *content: Html | None, note: str = "", size: str = "third") -> Html:
    """Return a box that takes at least a `third`, a `half`, a `wide` part or a `whole` row."""
    heading = tag("div", tag("h3", title), tag("span", note, class_="note"), class_="heading")
    return tag("div", heading, *content, class_=f"card {size}")


def tile(label: str, value: str, detail: str = "") -> Html:
    return tag("div", tag("dt", label), tag("dd", value), tag("dd", detail, class_="note"))


def tiles(*each: Html | None) -> Html:
    return tag("dl", *each, class_="tiles")


def notice(text: str, grave: bool = False) -> Html:
    return tag("p", text, class_="notice grave" if grave else "notice")


def badge(state: str) -> Html:
    return tag("span", state, class_=f"badge {state}" if state in _STATES else "badge")


def swatch(color: str) -> Html:
    return tag("i", class_="swatch", style=f"background:{color}")


def pairs(rows: Iterable[tuple[str, str]]) -> Html:
    """Return a table of keys and their values."""
    return tag("div", table((), rows), class_="pairs")


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str]],
    numeric: Collection[int] = (),
    best: int | None = None,
) -> Html:
    """Return a table whose `numeric` columns are set right, and whose row `best` stands out."""

    def cells(name: str, texts: Sequence[str]) -> Iterable[Html]:
        for column, text in enumerate(texts):
            shown = text if isinstance(text, Html) else shortened(text, _LONGEST_CELL)
            yield tag(name, shown, class_="number" if column in numeric else None)

    head = tag("thead", tag("tr", *cells("th", headings))) if headings else None
    body = (
        tag("tr", *cells("td", row), class_="best" if at == best else None)
        for at, row in enumerate(rows)
    )
    return tag("div", tag("table", head, tag("tbody", *body)), class_="scroll")


class Document(NamedTuple):
    """A page's title, and its `main` element."""

    title: str
    main: Html

    def as_bytes(self, is_live: bool = False) -> bytes:
        """Return the whole file. A live page also has the script that asks its server for news."""
        scripts, hashes = _scripts(is_live)
        # Only these very scripts may run, and nothing may be fetched. Plotly sets inline styles,
        # and saves a chart as a picture by way of a blob.
        policy = (
            f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; "
            "img-src data: blob:; base-uri 'none'; form-action 'none'"
        ) + "; connect-src 'self'" * is_live
        lines = [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            tag("title", f"{self.title} \N{MIDDLE DOT} fitrig"),
            '<link rel="icon" href="data:,">',
            tag("style", _asset("page.css")),
            "</head>\n<body>",
            tag("noscript", "The charts need JavaScript."),
            self.main,
            scripts,
            "</body>\n</html>\n",
        ]
        return encoded("\n".join(lines))


def document(title: str, header: Html, *content: Html | None) -> Document:
    footer = tag("footer", f"Written by fitrig on {_now()}.")
    return Document(title, tag("main", header, *content, footer))


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")  # A folder's name need not be valid Unicode.


def header(title: str, subtitle: str, badge: Html | None = None) -> Html:
    return tag("header", tag("div", tag("h1", title), badge), tag("p", subtitle, class_="note"))


@functools.cache
def _scripts(is_live: bool) -> tuple[Html, str]:
    """Return the script elements, and the hashes by which the policy knows them."""
    # Read as a file, since importing plotly's own figure classes takes longer than a whole report.
    if importlib.util.find_spec("plotly") is None:
        raise needs_extra("The report", "report")
    bundle = resources.files("plotly") / "package_data" / "plotly.min.js"
    own = ("page.js", "live.js") if is_live else ("page.js",)
    sources = (Html(bundle.read_text(encoding="utf-8")), *map(_asset, own))
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in sources)
    hashes = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    return joined(tag("script", text) for text in sources), hashes


def _asset(name: str) -> Html:
    return Html((resources.files(__package__) / name).read_text(encoding="utf-8"))


def _now() -> str:
    return time.strftime("%Y-%m-%d at %H:%M %Z")
