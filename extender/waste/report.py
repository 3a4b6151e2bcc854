"""The figures of `waste` in words, for a terminal and as one page."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice

from extender.parsing.fields import Json
from extender.reports.document import Table, figure, named, page, spelled, tagged, wrapped
from extender.reports.text import counted, paragraphs
from extender.waste.account import PARTS, UNNAMED
from extender.waste.dcgm import IDLE_BELOW

_TITLES = ("Active", "Held but idle", "Unrequested, on busy nodes", "Empty nodes", "Unknown")
_COLOURS = ("#0b7a4b", "#d55e00", "#e69f00", "#56b4e9", "#bbbbbb")
_MOST_ROWS, _MOST_ACTIONS = 15, 10
_WIDTH, _HEIGHT = 800, 220


def as_text(report: Json) -> str:
    return paragraphs(
        wrapped([_headline(report), _scope(report)]),
        *(table.text() for table in _tables(report)),
        wrapped(_notes(report), "- "),
        ["What to do first", *wrapped(_actions(report), "- ")],
    )


def as_page(report: Json) -> str:
    return page(
        "Where the GPU-hours went",
        [
            *(tagged("h1", _headline(report)), tagged("p", _scope(report)), *_chart(report)),
            *(table.html() for table in _tables(report)),
            *(
                "<h2>How to read this</h2><ul>",
                *(tagged("li", line) for line in _notes(report)),
                "</ul>",
            ),
            *(
                "<h2>What to do first</h2><ol>",
                *(tagged("li", s) for s in _actions(report)),
                "</ol>",
            ),
        ],
    )


def _headline(report: Json) -> str:
    hours, money = report["gpu_hours"], [report["money"][part] for part in PARTS[1:-1]]
    if not (known := sum(hours[part] for part in PARTS[:-1])):
        return "Nothing is known of what these GPUs did: no series shows how busy they were."
    cost = "" if None in money else f", at a cost of {sum(money):,.0f}"
    unused = known - hours["active"]
    wasted = f"{figure(unused)} ({unused / known:.0%})"
    return f"Of {figure(known)} measured GPU-hours, {wasted} did no work{cost}."


def _scope(report: Json) -> str:
    fleet = f"{counted(report['gpus'], 'GPU')} on {counted(report['nodes'], 'node')}"
    clusters = f" in {len(report['clusters'])} clusters" * (len(report["clusters"]) > 1)
    window = spelled(report["end"] - report["start"])
    return f"This covers {fleet}{clusters}, for {window} up to {_date(report['end'])}."


def _tables(report: Json) -> Iterator[Table]:
    def cell(hours: float, money: float | None) -> str:
        return figure(hours) + ("" if money is None or not hours else f" ({money:,.0f})")

    priced = any(pool["money"]["active"] is not None for pool in report["pools"].values())
    unit = "GPU-hours" + " (and their cost)" * priced
    pools = [("All", report), *(report["pools"].items() if len(report["pools"]) > 1 else ())]
    rows = [
        [name, *(cell(own["gpu_hours"][part], own["money"].get(part)) for part in PARTS)]
        for name, own in pools
    ]
    yield Table(f"{unit} by pool or model", ["", *_TITLES], rows)
    for noun in ("namespace", "workload"):
        every = report[f"{noun}s"]
        rows = [
            [name, *(cell(own[part], own["money"][part]) for part in PARTS[:2])]
            for name, own in islice(every.items(), _MOST_ROWS)
        ]
        some = f": the {_MOST_ROWS} most idle of {len(every):,}" * (len(every) > _MOST_ROWS)
        yield Table(f"{unit} by {noun}{some}", ["", *_TITLES[:2]], rows)


def _notes(report: Json) -> Iterator[str]:
    for warning in report["warnings"]:
        yield f"The server answered only in part, so these figures may be incomplete: {named(warning)}"
    yield (
        f"A GPU counts as idle for {spelled(report['interval_seconds'])} if no sample in that time shows"
        f" it {IDLE_BELOW:.0%} busy. Otherwise it counts as active, however lightly it was used."
    )
    if absent := report["before_first_or_after_last_sample"]:
        yield (
            f"Of the unknown GPU-hours, {figure(absent)} lie before a GPU's first sample or after its"
            " last, when its node may not have existed."
        )
    if any(name.endswith(UNNAMED) for name in report["namespaces"]):
        yield f"{UNNAMED} stands for GPUs that were in use while dcgm-exporter named no pod."
    if unpriced := [
        name for name, own in report["pools"].items() if own["money"]["active"] is None
    ]:
        yield f"To see money, give `prices` in --config for {', '.join(map(named, unpriced[:5]))}."


def _actions(report: Json) -> Iterator[str]:
    for one in report["actions"][:_MOST_ACTIONS]:
        worth = f"{figure(one['gpu_hours'])} GPU-hours"
        worth += "" if one["money"] is None else f", worth {one['money']:,.0f}"
        name = named(one["subject"])
        if one["action"] == "release_idle":
            idle = f"It was idle for {one['idle_pct']:g}% of its time"
            yield f"Scale {name} down when it has no work. {idle}: {worth}."
        elif one["action"] == "use_smaller_device":
            yield f"Give {name} {one['device']}. It never needed more, and that would have saved {worth}."
        elif one["action"] == "remove_empty_nodes":
            yield f"Let an autoscaler remove the nodes of {name} that run no GPU pod: up to {worth}."
        else:
            yield (
                f"Pack {name} with `snugfit deletion-costs`, and then with moves. The unrequested GPUs of"
                f" its busy nodes add up to whole nodes for up to {worth}."
            )
    if not report["actions"]:
        yield "Nothing: no measured GPU was idle."


def _chart(report: Json) -> Iterator[str]:
    points, gpus = report["over_time"], report["gpus"] or 1
    yield f"<h2>All {counted(report['gpus'], 'GPU')} over time</h2>"
    yield f'<svg role="img" aria-label="GPUs by use, over time" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
    # Each part is drawn from the bottom up, over those that lie above it.
    for count, colour in reversed(list(enumerate(_COLOURS, 1))):
        tops = (
            _HEIGHT * (1 - sum(point[part] for part in PARTS[:count]) / gpus) for point in points
        )
        steps = "".join(
            f"V{top:.1f}H{_WIDTH * n / len(points):.1f}" for n, top in enumerate(tops, 1)
        )
        yield f'<path fill="{colour}" d="M0 {_HEIGHT}{steps}V{_HEIGHT}Z"/>'
    yield f"</svg><p>From {_date(report['start'])} to {_date(report['end'])}.<br>"
    for title, colour in zip(_TITLES, _COLOURS, strict=True):
        key = f'<i class="key" style="background:{colour}"></i>'
        yield f'<span style="white-space:nowrap">{key}{title}</span>'
    yield "</p>"


def _date(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"
