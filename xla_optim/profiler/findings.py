"""Turns what a recorder gathered into findings and notes."""

from xla_optim.profiler import remedies
from xla_optim.profiler.ledger import Transfer
from xla_optim.profiler.meta_timer import MetaTimer
from xla_optim.profiler.recorder import KEPT_STEPS, Recorder
from xla_optim.profiler.report import Finding, Kind, Report
from xla_optim.profiler.sites import Site
from xla_optim.profiler.tally import Tally
from xla_optim.profiler.text import plural
from xla_optim.profiler.tracing import RankedOp

# Meta references are worth a finding once they are this part of the optimizer's op time.
_NOTABLE_META_SHARE = 0.2
# Elsewhere, once they are this part of the step and this long.
_NOTABLE_STEP_SHARE, _NOTABLE_MS = 0.1, 2.0


def fill_report(report: Report, recorder: Recorder) -> None:
    ranking = recorder.tracing.ranking()
    report.optimizers = list(recorder.optimizer_names)
    report.used_xla = recorder.used_xla
    report.steps = [*recorder.first_steps, *recorder.last_steps]
    report.warmup, report.steady = recorder.warmup_totals, recorder.steady_totals
    report.ops = [entry.op for entry in ranking]
    report.findings = _findings(report, recorder, ranking) if recorder.used_xla else []
    report.advice = _advice(report, recorder) if recorder.used_xla else []
    report.notes = _notes(report, recorder)
    report._spans = [*recorder.phase_spans, *recorder.op_spans]


def _findings(report: Report, recorder: Recorder, ranking: list[RankedOp]) -> list[Finding]:
    findings = []
    for cause, tally in recorder.recompiles.tallies():
        message = f"{plural(tally.count, 'late compile')} in {tally.when()}: {cause.detail}"
        remedy = remedies.for_recompile(cause.reason, cause.optimizer)
        findings.append(_finding("recompile", message, remedy, cause.site, tally))

    # One-off reads are normal in the warm-up, so it is judged only if nothing followed it.
    transfers = recorder.ledger.tallies(warmup=not recorder.steady_totals.steps)
    for transfer, tally in sorted(_merged(transfers).items(), key=lambda item: -item[1].count):
        findings.append(_transfer_finding(transfer, tally))

    steps = recorder.tracing.steps
    findings += _meta_findings(ranking, steps)
    for site, timing in recorder.tracing.clipping.items():
        message = (
            f"gradient clipping traces {plural(timing.calls, 'op')} "
            f"in {timing.seconds * 1e3:.1f} ms a step"
        )
        tally = Tally(timing.calls, first_steps=steps)
        remedy = remedies.for_clipping(
            by_trainer=recorder.tracing.clips_for_trainer, optimizer_clips=recorder.optimizer_clips
        )
        findings.append(_finding("tracing", message, remedy, site, tally))
    return findings + _in_place_findings(report, recorder)


def _merged(transfers: dict[Transfer, Tally]) -> dict[Transfer, Tally]:
    """Which of an optimizer's lines reads is all one to its user. The first stands for all."""
    firsts: dict[Transfer, Transfer] = {}
    merged: dict[Transfer, Tally] = {}
    for transfer, tally in transfers.items():
        site = transfer.site
        key = transfer._replace(site=site._replace(origin=None)) if site else transfer
        first = firsts.setdefault(key, transfer) if transfer.optimizer else transfer
        merged.setdefault(first, Tally()).absorb(tally)
    return merged


def _in_place_findings(report: Report, recorder: Recorder) -> list[Finding]:
    notable_ms = max(_NOTABLE_MS, _NOTABLE_STEP_SHARE * report.median_ms.get("total", 0))
    findings = []
    for site, timing in recorder.tracing.in_place.items():
        if timing.meta_seconds * 1e3 > notable_ms:
            message = (
                f"in-place ops outside the optimizer take {timing.seconds * 1e3:.1f} ms a step, "
                f"{timing.meta_seconds / timing.seconds:.0%} of it in meta references"
            )
            tally = Tally(timing.calls, first_steps=recorder.tracing.steps[-1:])
            findings.append(_finding("tracing", message, remedies.IN_PLACE, site, tally))
    return findings


def _advice(report: Report, recorder: Recorder) -> list[Finding]:
    """What a healthy run could still gain."""
    advice, median, steady = [], report.median_ms, report.steady
    if size := recorder.live_gradient_bytes:
        message = (
            f"{size / 2**20:,.1f} MB of gradients are alive at the sync, so the device keeps and "
            "writes them out, and cannot fuse them into the update"
        )
        advice.append(Finding("gradients", message, remedies.LIVE_GRADIENTS, 1))
    is_steady = not any(x.kind in ("recompile", "fallback") for x in report.findings)
    is_one_graph = is_steady and steady.executions < 2 * steady.steps and not recorder.used_dynamo
    traced = median.get("forward", 0) + median.get("backward", 0)
    if (
        recorder.is_all_ours
        and not recorder.used_dynamo
        and is_one_graph
        and traced > max(_NOTABLE_MS, median.get("total", 0) / 2)
    ):
        message = (
            f"forward and backward trace the same graph again, in up to {traced:.1f} ms a step"
        )
        advice.append(Finding("capture", message, remedies.CAPTURE, 1))
    return advice


def _transfer_finding(transfer: Transfer, tally: Tally) -> Finding:
    if transfer.kind == "sync":
        what = plural(tally.count, "host read") + (f" ({transfer.name})" if transfer.name else "")
        remedy = remedies.for_read(transfer.name, transfer.optimizer)
    else:
        what = f"{plural(tally.count, 'CPU fallback')} of {transfer.name}"
        remedy = remedies.for_fallback(transfer.shape_from_data, transfer.optimizer)
    message = f"{what} in {tally.when()}"
    if transfer.optimizer:
        message += f", inside {remedies.qualified_name(transfer.optimizer)}.step()"
    if transfer.site is None:
        message += "; no probed step showed the line"
    return _finding(transfer.kind, message, remedy, transfer.site, tally)


def _meta_findings(ranking: list[RankedOp], steps: list[int]) -> list[Finding]:
    total_ms = sum(entry.op.total_ms for entry in ranking)
    meta_ms = sum(entry.op.meta_ms for entry in ranking)
    if meta_ms <= _NOTABLE_META_SHARE * total_ms:
        return []
    worst = sorted((e for e in ranking if e.op.meta_ms), key=lambda e: -e.op.meta_ms)[:3]
    message = (
        f"meta references and decompositions take {meta_ms / total_ms:.0%} of the time of the "
        f"optimizer's ops, most of all in {', '.join(entry.op.name for entry in worst)}"
    )
    op, optimizer, site = worst[0]
    tally = Tally(op.calls, first_steps=steps)
    return [_finding("tracing", message, remedies.for_meta_references(optimizer), site, tally)]


def _finding(kind: Kind, message: str, remedy: str, site: Site | None, tally: Tally) -> Finding:
    file, line, origin = site or (None, None, None)
    return Finding(kind, message, remedy, tally.count, tuple(tally.first_steps), file, line, origin)


def _notes(report: Report, recorder: Recorder) -> list[str]:
    notes = []
    if not report.steps:
        notes.append(
            "No optimizer step was completed. The profiler follows torch.optim.Optimizer.step(), "
            "outside torch.compile, on the thread that started it."
        )
    elif not report.used_xla:
        notes.append("Nothing ran on an XLA device, so there is no tracing to profile.")
    else:
        notes += _limits(report, recorder)
    if recorder.shares_process:
        notes.append(
            "Other threads of this process also stepped optimizers. The times are this thread's "
            "alone, but torch_xla counts per process: counts and their lines may include theirs."
        )
    return notes


def _limits(report: Report, recorder: Recorder) -> list[str]:
    notes = []
    if not report.steady.steps:
        notes.append("The run ended within the warm-up: findings describe the warm-up steps.")
    elif not report.median_ms:
        notes.append("Every step after the warm-up was probed: run more steps to get times.")
    if len(report.steps) < report.warmup.steps + report.steady.steps:
        notes.append(f"Times cover the last {KEPT_STEPS} steps; counts cover the whole run.")
    if recorder.ledger.overflowed:
        notes.append("Too many lines read from the device to list: the last ones are merged.")
    if recorder.used_dynamo:
        notes.append("Only optimizer.step() was probed, as capture or torch.compile is in use.")
    if not MetaTimer.available():
        notes.append("Another Python profiler is running, so meta references were not timed.")
    rest = recorder.open_step
    counts = {
        "host read": rest.host_reads,
        "CPU fallback": rest.fallbacks,
        "compile": rest.compiles,
    }
    if listed := ", ".join(plural(count, noun) for noun, count in counts.items() if count):
        notes.append(f"After the last whole step, and not counted above: {listed}.")
    return notes
