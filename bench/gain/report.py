"""Lays the report out for a terminal, and as one page that needs no other file."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from textwrap import wrap

import orjson

from bench.gain import wording
from extender.parsing.fields import Json
from extender.parsing.saving import save_files
from extender.reports.text import columns, paragraphs

_WIDTH = 100
_STYLE = """
@page { margin: 12mm }
body { font: 14px/1.4 system-ui, sans-serif; color: #1c2420; background: #fff;
       max-width: 50rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.45em; line-height: 1.25 } h2 { font-size: 1em; margin: 1.2em 0 .2em }
section { overflow-x: auto } ul { font-size: .88em; color: #48524d; margin: 0; padding-left: 1.2em }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .15em .5em; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
td:first-child { text-align: left; white-space: pre-wrap; width: 36%; min-width: 11em }
th:last-child, td:last-child { background: #e9f5ef }
.bars { display: grid; grid-template-columns: max-content 1fr; gap: .25em .8em }
.bar { display: flex; background: #f1f2f1; print-color-adjust: exact }
.bar i { background: #0b7a4b } .bar i + i { background: #e69f00 }
@media print { body { font-size: 12px; margin: 0 auto } }
"""


def as_text(report: Json) -> str:
    def wrapped(lines: Iterable[str], mark: str = "") -> Iterator[str]:
        for line in lines:
            yield from wrap(mark + line, _WIDTH, subsequent_indent=" " * len(mark))

    return paragraphs(
        [wording.headline(report)],
        wrapped([wording.scope(report)]),
        *([table.title, *columns(table.header, table.rows)] for table in wording.tables(report)),
        wrapped(wording.findings(report)),
        ["Assumptions", *wrapped(wording.assumptions(report), "- ")],
    )


def write_report(folder: Path, report: Json) -> None:
    files = {
        "gain.json": orjson.dumps(report, option=orjson.OPT_INDENT_2).decode(),
        "gain.txt": as_text(report),
        "gain.html": "\n".join(_html(report)),
    }
    save_files(folder, {name: content + "\n" for name, content in files.items()})


def _html(report: Json) -> Iterator[str]:
    def tagged(tag: str, sentence: str) -> str:
        return f"<{tag}>" + re.sub("`(.+?)`", r"<code>\1</code>", escape(sentence)) + f"</{tag}>"

    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width">'
    yield f"<title>What snugfit would gain</title><style>{_STYLE}</style>"
    yield tagged("h1", wording.headline(report))
    yield tagged("p", wording.scope(report))
    yield from (tagged("p", line) for line in wording.findings(report))
    yield "<h2>All GPUs: allocated (green), idle on busy nodes (amber), on idle nodes (grey)</h2>"
    yield '<div class="bars">'
    for name, own in wording.contenders(report).items():
        parts = own["allocated_gpus"], max(own["gpus_of_busy_nodes"] - own["allocated_gpus"], 0)
        widths = (100 * part / (report["gpus"] or 1) for part in parts)
        bars = "".join(f'<i style="width:{width:.2f}%"></i>' for width in widths)
        yield f'<span>{name}</span><span class="bar">{bars}</span>'
    yield "</div>"
    yield from (f"<section>{table.html()}</section>" for table in wording.tables(report))
    yield "<h2>Assumptions</h2><ul>"
    yield from (tagged("li", line) for line in wording.assumptions(report))
    yield "</ul></html>"
