"""Words a report as tables and lists of findings, and prints them. The HTML page shows the same."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from xla_optim.source_files import display_path
from xla_optim.tools.profiler.remedies import TO_KEEP_OPTIMIZER
from xla_optim.tools.profiler.report import PHASES, Finding, Op, Report, Step

Table = list[list[str]]

PHASE_LABELS = {
    "forward": "forward and other",
    "backward": "backward",
    "optimizer": "optimizer.step()",
    "sync": "sync",
}
_NO_FINDINGS = "No host reads, CPU fallbacks, late compiles or slow tracing."
_WIDTH = 100
_LISTED_STEPS, _LISTED_OPS = 12, 8


def render_text(report: Report) -> str:
    blocks = []
    if report.steps and report.used_xla:
        blocks.append([headline(report)])
        blocks += map(aligned, tables(report, _LISTED_STEPS, _LISTED_OPS).values())
        blocks.append(textwrap.wrap(captured_part(report), _WIDTH))
        for title, findings in finding_sections(report).items():
            blocks.append([f"{title}:" if findings else title])
            remedies = [finding.remedy for finding in findings]
            for number, finding in enumerate(findings, 1):
                first = remedies.index(finding.remedy) + 1
                remedy = finding.remedy if first == number else f"as for {first}."
                blocks.append(_finding_lines(number, finding, remedy))
    blocks += [textwrap.wrap(note, _WIDTH) for note in report.notes]
    return "\n\n".join("\n".join(map(_printable, block)) for block in blocks if block)


def tables(report: Report, max_steps: int, max_ops: int) -> dict[str, Table]:
    """The tables by heading. The first row of each names its columns."""
    found = {
        "Phases": _time_table(report) if report.median_ms else [],
        "Counts": _totals_table(report),
        "Steps": _step_table(report, max_steps),
        "Optimizer ops by tracing time": _op_table(report.ops[:max_ops]) if report.ops else [],
    }
    return {title: table for title, table in found.items() if table}


def finding_sections(report: Report) -> dict[str, list[Finding]]:
    """The findings and the advice by heading. Advice goes first if it saves the most."""
    findings, top = _by_cause(report.findings), report.top_finding
    leading = [x for x in report.advice if x is top and findings]
    sections = {
        "Start here": leading,
        plural(len(findings), "finding") if findings else _NO_FINDINGS: findings,
        "Could be faster": [x for x in report.advice if x not in leading],
        "Not captured": report.uncaptured,
    }
    return {title: x for title, x in sections.items() if x or title == _NO_FINDINGS}


def captured_part(report: Report) -> str:
    totals = report.steady if report.steady.steps else report.warmup
    nodes, ops = (round(x / totals.steps) for x in (totals.captured_nodes, totals.traced_ops))
    if not totals.captured_nodes:
        return f"Nothing is captured: a step traces {plural(ops, 'op')}."
    replayed = plural(max(nodes, 1), "captured node")
    return f"A step replays {replayed}, and still traces {plural(ops, 'op')}."


def _by_cause(findings: Sequence[Finding]) -> list[Finding]:
    """Joins those that have one line and one remedy, such as all that one optimizer causes."""
    alike: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        alike[finding.file, finding.line, finding.remedy.partition(TO_KEEP_OPTIMIZER)[0]].append(
            finding
        )
    return [
        replace(
            first,
            message="; ".join([first.message, *(f"[{x.kind}] {x.message}" for x in others)]),
            remedy=max((x.remedy for x in (first, *others)), key=len),
        )
        for first, *others in alike.values()
    ]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def milliseconds(value: float) -> str:
    return f"{value:,.2f}" if value < 10 else f"{value:,.1f}"


def headline(report: Report) -> str:
    replica = "" if report.replica is None else f"Replica {report.replica}: "
    steps = plural(report.warmup.steps + report.steady.steps, "step")
    return f"{replica}{steps} of {', '.join(report.optimizers)} ({report.warmup.steps} warm-up)"


def location(finding: Finding) -> str:
    if finding.file is None:
        return ""
    origin = f", in {finding.origin}" if finding.origin else ""
    return f"{display_path(finding.file)}:{finding.line}{origin}"


def step_label(step: Step) -> str:
    return f"{step.number}{' warm-up' if step.warmup else ' probed' if step.probed else ''}"


def _totals_table(report: Report) -> Table:
    header = ["Totals", "steps", "compiles", "compile s", "executions", "host reads", "fallbacks"]
    return [header] + [
        [name, f"{t.steps:,}", f"{t.compiles:,}", f"{t.compile_ms / 1e3:.2f}"]
        + [f"{count:,}" for count in (t.executions, t.host_reads, t.fallbacks)]
        for name, t in (("warm-up", report.warmup), ("after warm-up", report.steady))
    ]


def _step_table(report: Report, limit: int) -> Table:
    """One row per step; the middle of a run longer than `limit` is left out."""
    rows = [
        [step_label(step)]
        + [milliseconds(getattr(step, f"{phase}_ms")) for phase in PHASES]
        + [str(step.compiles), f"{step.compile_ms:,.0f}"]
        + [str(count) for count in (step.executions, step.host_reads, step.fallbacks)]
        for step in report.steps
    ]
    if len(rows) > limit:
        rows[limit - 3 : -2] = [["..."] + [""] * 9]
    counts = ["compiles", "compile", "executions", "reads", "fallbacks"]
    return [["Step (ms)", *PHASES, *counts], *rows]


def _time_table(report: Report) -> Table:
    median = report.median_ms
    whole = sum(median[phase] for phase in PHASES)
    return [
        ["Host time per step", "median ms", "share"],
        *(
            [label, milliseconds(median[phase]), f"{median[phase] / whole:.0%}"]
            for phase, label in PHASE_LABELS.items()
        ),
        ["whole step", milliseconds(median["total"]), ""],
    ]


def _op_table(ops: list[Op]) -> Table:
    return [["Optimizer ops (probed)", "calls", "ms", "meta ms", "slowest at"]] + [
        [op.name, f"{op.calls:,}", milliseconds(op.total_ms), milliseconds(op.meta_ms), op.where]
        for op in ops
    ]


def _finding_lines(number: int, finding: Finding, remedy: str) -> list[str]:
    def wrap(text: str, first: str) -> list[str]:
        return textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=first,
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )

    return [
        *wrap(f"[{finding.kind}] {finding.message}", f"{number:>2}. "),
        *([f"    at {location(finding)}"] if finding.file else []),
        *wrap(f"Remedy: {remedy}", "    "),
    ]


def aligned(table: Table) -> list[str]:
    """Numbers go to the right of their columns, and names and places to the left."""
    text_columns = [i for i, title in enumerate(table[0]) if i == 0 or title == "slowest at"]
    table = [table[0], *([f"  {row[0]}", *row[1:]] for row in table[1:])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index in text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    ]


def _printable(line: str) -> str:
    """Spell out control characters, so that a file's name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
