"""Renders reports in the trace event format that Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from xla_optim.tools.profiler.report import PHASES, Report, Span
from xla_optim.tools.profiler.text import PHASE_LABELS, step_label

_TRACKS = ("steps", "phases", "optimizer ops (probed steps)")


def render_trace(reports: Sequence[Report]) -> dict[str, Any]:
    zero = min((span.start_ms for report in reports for span in report._spans), default=0.0)
    events = [x for pid, report in enumerate(reports, 1) for x in _events(report, pid, zero)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(report: Report, pid: int, zero: float) -> Iterator[dict[str, Any]]:
    def name(kind: str, track: int, label: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": pid, "tid": track, "args": {"name": label}}

    def interval(label: str, track: int, first: Span, last: Span) -> dict[str, Any]:
        # Whole microseconds, so that rounding cannot make neighbours overlap.
        times = (first.start_ms, last.start_ms + last.duration_ms)
        start, end = (round((time - zero) * 1e3) for time in times)
        return {"ph": "X", "name": label, "pid": pid, "tid": track, "ts": start, "dur": end - start}

    yield name("process_name", 0, "host" if report.replica is None else f"replica {report.replica}")
    for track, label in enumerate(_TRACKS, 1):
        yield name("thread_name", track, label)

    phases: dict[int, list[Span]] = {step.number: [] for step in report.steps}
    for span in report._spans:
        if span.step not in phases:
            continue
        if span.name in PHASES:
            phases[span.step].append(span)
            yield interval(PHASE_LABELS[span.name], 2, span, span)
        else:
            yield interval(span.name, 3, span, span)
    for step in report.steps:
        if spans := phases[step.number]:
            yield {
                **interval(f"step {step_label(step)}", 1, spans[0], spans[-1]),
                "args": vars(step),
            }
