"""Writes a comparison as a table, JSON, plots and one self-contained page."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import orjson

from bench.compare.plots import plots
from bench.compare.tables import Table, tables
from extender.parsing.fields import Json

FORMAT = 1
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>snugfit: policies compared</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #ddd }}
th:first-child, td:first-child {{ text-align: left }}
section {{ overflow-x: auto; margin: 2rem 0 }} svg {{ max-width: 100%; height: auto }}
</style>
<h1>Policies compared</h1>
{sections}
</html>
"""


def write_report(folder: Path, runs: Sequence[Json]) -> None:
    overall, by_trace = tables(runs)
    drawn = plots(runs)
    sections = (_html(overall), *drawn.values(), _html(by_trace))
    files = {
        "results.json": orjson.dumps({"format": FORMAT, "runs": runs}).decode(),
        "results.md": f"{overall.markdown()}\n{by_trace.markdown()}",
        "report.html": _PAGE.format(
            sections="\n".join(f"<section>{s}</section>" for s in sections)
        ),
        **{f"{name}.svg": svg for name, svg in drawn.items()},
    }
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")


def _html(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join(row("td", cells) for cells in table.rows)
    return f"<h2>{escape(table.title)}</h2><table>{row('th', table.header)}\n{body}</table>"
