"""The HTML file around a page's content, with everything that it needs inside."""

from __future__ import annotations

import base64
import functools
import hashlib
import time
from importlib import resources

from .markup import Html, joined, tag


def document(title: str, header: Html, *content: Html | None) -> str:
    main = tag("main", header, *content, tag("footer", f"Written by fitrig on {_now()}."))
    scripts, hashes = _scripts()
    # Only these very scripts may run, and nothing may be fetched. Plotly sets inline styles, and
    # saves a chart as a picture by way of a blob.
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            tag("title", f"{title} \N{MIDDLE DOT} fitrig"),
            '<link rel="icon" href="data:,">',
            tag("style", _asset("page.css")),
            "</head>\n<body>",
            tag("noscript", "The charts need JavaScript."),
            main,
            scripts,
            "</body>\n</html>\n",
        ]
    )


def header(title: str, subtitle: str, badge: Html | None = None) -> Html:
    return tag("header", tag("div", tag("h1", title), badge), tag("p", subtitle, class_="note"))


@functools.cache
def _scripts() -> tuple[Html, str]:
    """Return the script elements, and the hashes by which the policy knows them."""
    # Read as a file, since importing plotly's own figure classes takes longer than a whole report.
    bundle = resources.files("plotly") / "package_data" / "plotly.min.js"
    sources = (Html(bundle.read_text(encoding="utf-8")), _asset("page.js"))
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in sources)
    hashes = " ".join(f"'sha256-{digest.decode()}'" for digest in digests)
    return joined(tag("script", text) for text in sources), hashes


def _asset(name: str) -> Html:
    return Html((resources.files(__package__) / name).read_text(encoding="utf-8"))


def _now() -> str:
    return time.strftime("%Y-%m-%d at %H:%M %Z")
