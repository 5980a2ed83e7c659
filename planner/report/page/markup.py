"""Pieces of a page. Whatever is not `Html` already is escaped, so a user's names stay text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple


class Html(str):
    """Text that is markup."""


class Number(NamedTuple):
    """A cell that shows `text`, and sorts by `value`."""

    value: float
    text: str


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(name: str, *children: str, css: str = "", **attributes: str) -> Html:
    pairs = {"class": css, **attributes}.items()
    written = "".join(f' {key.replace("_", "-")}="{escape(value)}"' for key, value in pairs if value)
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def section(title: str, lead: str, *children: str, css: str = "") -> Html:
    return tag("section", tag("h2", title), tag("p", lead), *children, css=css)


def plain_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Html:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *map(_cell, headings, row)) for row in rows)
    return tag("table", tag("thead", head), tag("tbody", *body), css="listing")


def _cell(heading: str, value: str | Number) -> Html:
    """In a narrow window a row becomes a list, and each cell shows its own heading."""
    if isinstance(value, Number):
        return tag("td", value.text, css="number", data_value=repr(value.value), data_heading=heading)
    return tag("td", value, data_heading=heading)


def sortable(headings: Sequence[str], rows: Sequence[Sequence[str | Number]], chosen: int | None) -> Html:
    """A table that sorts when a heading is clicked. Row `chosen` stands out."""
    head = (
        tag("th", tag("button", heading), css="number" if isinstance(value, Number) else "")
        for heading, value in zip(headings, rows[0], strict=True)
    )
    body = (
        tag("tr", *map(_cell, headings, row), css="chosen" if index == chosen else "") for index, row in enumerate(rows)
    )
    table = tag("table", tag("thead", tag("tr", *head)), tag("tbody", *body), css="listing")
    return tag("div", table, css="scroll")
