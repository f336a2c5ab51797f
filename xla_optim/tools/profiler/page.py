"""Renders reports as one HTML page with no scripts and no outside resources."""

import math
from collections.abc import Sequence
from html import escape
from importlib import resources

from xla_optim.tools.profiler import text
from xla_optim.tools.profiler.report import Finding, Report, Step

_CHARTED_STEPS, _LISTED_OPS = 200, 20
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 270, 64, 34, 26


def render_page(reports: Sequence[Report], command: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>Profile of {escape(command)}</title><style>{style}</style></head><body>"
        f"<header><p>xla-optim profile</p><h1>{escape(command)}</h1></header>"
        f"{''.join(map(_report, reports))}</body></html>\n"
    )


def _report(report: Report) -> str:
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in report.notes)
    if not report.steps or not report.used_xla:
        return f"<article>{notes}</article>"
    sections = {
        title: "".join(map(_finding, findings)) or '<p class="clean">Nothing to mend.</p>'
        for title, findings in text.finding_sections(report).items()
    } | {
        "Capture": f"<p>{text.captured_part(report)}</p>",
        "Host time per step": _timeline(report),
    }
    for title, table in text.tables(report, len(report.steps), _LISTED_OPS).items():
        sections[title] = _table(table)
    sections["Steps"] = f"<details><summary>Every step</summary>{sections['Steps']}</details>"
    body = "".join(
        f"<section><h2>{title}</h2>{content}</section>" for title, content in sections.items()
    )
    lead = f'<p class="lead">{escape(text.headline(report))}</p>'
    return f"<article>{lead}{notes}{body}</article>"


def _finding(finding: Finding) -> str:
    where = f"<p><code>{escape(text.location(finding))}</code></p>" if finding.file else ""
    return (
        f'<div class="finding"><span class="kind">{finding.kind}</span><div>'
        f"<h3>{escape(finding.message)}</h3>{where}<p>{escape(finding.remedy)}</p></div></div>"
    )


def _timeline(report: Report) -> str:
    steps = report.steps[-_CHARTED_STEPS:]
    # Scale to the timed steps: one compile would otherwise flatten all the others.
    timed = sorted(s.total_ms for s in steps if not s.warmup and not s.probed)
    tallest = (
        min(timed[-1], 3 * timed[len(timed) // 2]) if timed else max(s.total_ms for s in steps)
    )
    tick = _round_up(tallest * 1.1 / 4)
    floor, slot = _HEIGHT - _BOTTOM, min((_WIDTH - _LEFT) / len(steps), 90)
    scale = (floor - _TOP) / (4 * tick)

    shapes = []
    for index in range(5):
        y = floor - index * tick * scale
        shapes.append(
            f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
            f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{index * tick:g} ms</text>'
        )
    label_every = int(_round_up(max(len(steps) / 24, 1)))
    for index, step in enumerate(steps):
        middle = _LEFT + (index + 0.5) * slot
        shapes.append(_bar(step, middle, slot * 0.72, scale))
        if step.number % label_every == 0:
            shapes.append(f'<text x="{middle:.1f}" y="{_HEIGHT - 8}">{step.number}</text>')

    keys = [*text.PHASE_LABELS.items(), ("compiled", "compile"), ("fetched", "read or fallback")]
    legend = "".join(f'<span><i class="{name}"></i>{label}</span>' for name, label in keys)
    caption = "Pale steps are warm-up or probed, and not in the medians. Tall bars are cut off."
    if len(steps) < len(report.steps):
        caption += f" The last {len(steps)} steps are shown."
    return (
        f'<p class="legend">{legend}</p>'
        f'<div class="scroll"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"'
        f' aria-label="Host time per step">{"".join(shapes)}</svg></div>'
        f'<p class="caption">{caption}</p>'
    )


def _bar(step: Step, middle: float, width: float, scale: float) -> str:
    shapes, y = [], float(_HEIGHT - _BOTTOM)
    tooltip = [f"step {text.step_label(step)}"]
    for phase, label in text.PHASE_LABELS.items():
        elapsed = getattr(step, f"{phase}_ms")
        height = min(elapsed * scale, y - _TOP)
        y -= height
        tooltip.append(f"{label}: {text.milliseconds(elapsed)} ms")
        shapes.append(
            f'<rect class="{phase}" x="{middle - width / 2:.1f}" y="{y:.1f}"'
            f' width="{width:.1f}" height="{height:.1f}"/>'
        )
    marks = (("compiled", step.compiles, 9), ("fetched", step.host_reads + step.fallbacks, 22))
    shapes += [
        f'<circle class="{name}" cx="{middle:.1f}" cy="{row}" r="{min(width / 2, 4):.1f}"/>'
        for name, count, row in marks
        if count
    ]
    tooltip.append(f"compiles {step.compiles}, reads {step.host_reads}, fallbacks {step.fallbacks}")
    title = "\n".join(tooltip)
    pale = "pale" if step.warmup or step.probed else ""
    return f'<g class="{pale}"><title>{title}</title>{"".join(shapes)}</g>'


def _table(table: text.Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = row(table[0], "th") + "".join(row(cells, "td") for cells in table[1:])
    return f'<div class="scroll"><table>{rows}</table></div>'


def _round_up(value: float) -> float:
    """The next round number, for an axis."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 3, 5, 10) if unit * factor >= value)
