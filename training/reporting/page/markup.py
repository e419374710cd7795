"""The pieces of the page. Any text that is not an `Html` is escaped on its way in."""

from __future__ import annotations

import html
from collections.abc import Collection, Iterable, Sequence

from .formats import shortened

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
