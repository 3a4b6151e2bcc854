"""Writes a comparison as a table, JSON, plots and one self-contained page."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import orjson

from bench.compare.plots import CLASS_WORDS, plots
from bench.compare.tables import tables
from bench.compare.verdict import conditions, verdict
from extender.parsing.fields import Json
from extender.parsing.saving import save_files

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


def summary(runs: Sequence[Json]) -> str:
    """Returns the winner, the conditions and the main table, as Markdown."""
    blocks = ("\n".join(lines).replace("<", "&lt;") for lines in (verdict(runs), conditions(runs)))
    return "\n\n".join([*blocks, tables(runs)[0].markdown()])


def _classes() -> str:
    terms = "".join(
        f"<li><strong>{label}</strong> (<code>{name}</code>): {meaning}</li>"
        for name, (label, meaning) in CLASS_WORDS.items()
    )
    opening = "Idle GPU is classed by what a typical pod would find on its node."
    return f"<p>{opening}</p><ul>{terms}</ul>"


def write_report(folder: Path, runs: Sequence[Json]) -> None:
    overall, by_trace = tables(runs)
    drawn = plots(runs)
    opening = [f"<p><strong>{escape(line)}</strong></p>" for line in verdict(runs)]
    opening += [f"<p>{escape(line)}</p>" for line in conditions(runs)]
    classes = [_classes()] * ("classes" in drawn)
    sections = ("".join(opening), overall.html(), *drawn.values(), *classes, by_trace.html())
    page = _PAGE.format(sections="\n".join(f"<section>{s}</section>" for s in sections))
    files = {
        "results.json": orjson.dumps({"format": FORMAT, "runs": runs}).decode(),
        "results.md": f"{summary(runs)}\n{by_trace.markdown()}",
        "report.html": page,
        **{f"{name}.svg": svg for name, svg in drawn.items()},
    }
    save_files(folder, files)
