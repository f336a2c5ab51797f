"""Turns what a recorder gathered into findings and notes."""

import statistics

from xla_optim.capturing import obstacles
from xla_optim.libraries.table import match_of
from xla_optim.source_files import display_path
from xla_optim.tools.profiler import remedies
from xla_optim.tools.profiler.ledger import Transfer
from xla_optim.tools.profiler.meta_timer import MetaTimer
from xla_optim.tools.profiler.op_ranking import RankedOp
from xla_optim.tools.profiler.recorder import KEPT_STEPS, Recorder
from xla_optim.tools.profiler.report import Finding, Kind, Report
from xla_optim.tools.profiler.sites import Site
from xla_optim.tools.profiler.tally import Tally
from xla_optim.tools.profiler.text import plural, render_text

# Meta references are worth a finding once they are this part of the optimizer's op time.
_NOTABLE_META_SHARE = 0.2
# Any other cost is worth a mention once it is this part of the step, and this long.
_NOTABLE_STEP_SHARE, _NOTABLE_MS = 0.1, 2.0
# No op takes longer to trace, so time beyond this goes to something else, such as loading data.
_LONGEST_OP_MS = 0.5
# Recording a graph takes so many times as long as tracing it, and Dynamo takes this long to start.
_RECORDING_COST, _RECORDING_START_MS = 70, 3000
_NOTABLE_OPS = 20
_PURPOSES = {
    "logging": "the Trainer's logging",
    "evaluation": "the Trainer's evaluation",
    "checkpoint": "the Trainer's checkpoints",
    "mask": "transformers' check of the attention mask",
    "reduction": "xm.mesh_reduce",
}


def fill_report(report: Report, recorder: Recorder) -> None:
    ranking = recorder.ops.ranking()
    report.optimizers = list(
        dict.fromkeys(map(remedies.qualified_name, recorder.optimizer_classes))
    )
    report.used_xla = recorder.used_xla
    report.steps = [*recorder.first_steps, *recorder.last_steps]
    report.warmup, report.steady = recorder.warmup_totals, recorder.steady_totals
    report.ops = [entry.op for entry in ranking]
    report.findings = _findings(report, recorder, ranking) if recorder.used_xla else []
    report.advice = _advice(report, recorder) if recorder.used_xla else []
    report.uncaptured = _uncaptured(report, recorder)
    report.notes = _notes(report, recorder)
    report._spans = [*recorder.phase_spans, *recorder.op_spans]
    report._text = render_text(report)


def _findings(report: Report, recorder: Recorder, ranking: list[RankedOp]) -> list[Finding]:
    findings, steady, median = [], report.steady, report.median_ms
    # One-off reads are normal in the warm-up, so it is judged only if nothing followed it.
    transfers = recorder.ledger.tallies(warmup=not steady.steps)
    for cause, tally in recorder.recompiles.tallies():
        message = f"{plural(tally.count, 'late compile')} in {tally.when()}: {cause.detail}"
        remedy = remedies.for_recompile(cause.reason, cause.optimizer)
        if cause.reason == "new read":  # The user cannot move a library's read.
            reads = (x for x in transfers if x.purpose and x.site == cause.site)
            remedy = next(map(remedies.for_read, reads), remedy)
        saving = _per_step(report, tally, tally.count * steady.compile_ms / max(steady.compiles, 1))
        findings.append(_finding("recompile", message, remedy, cause.site, tally, saving))

    merged = _merged(transfers, recorder)
    for transfer, (tally, waited) in sorted(merged.items(), key=lambda item: -item[1][0].count):
        saving = _per_step(report, tally, waited)
        if saving and transfer.optimizer and match_of(transfer.optimizer):
            saving = max(saving, median.get("optimizer", 0))
        findings.append(_transfer_finding(transfer, tally, saving))

    steps = recorder.ops.steps
    findings += _meta_findings(ranking, steps, median.get("optimizer"))
    for site, timing in recorder.ops.clipping.items():
        message = (
            f"gradient clipping traces {plural(timing.calls, 'op')} "
            f"in {timing.seconds * 1e3:.1f} ms a step"
        )
        tally = Tally(timing.calls, first_steps=steps)
        remedy = remedies.for_clipping(
            by_trainer=recorder.ops.clips_for_trainer, optimizer_clips=recorder.optimizer_clips
        )
        saving = _outside_optimizer(report, timing.seconds)
        findings.append(_finding("tracing", message, remedy, site, tally, saving))
    return _ranked(findings + _in_place_findings(report, recorder))


def _ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.saving_ms)


def _per_step(report: Report, tally: Tally, total_ms: float) -> float:
    """Spreads a cost over the steps. A cost that came only once counts as 0."""
    steps = report.steady.steps or report.warmup.steps
    return 0.0 if tally.step_count == 1 and steps > 2 else total_ms / max(steps, 1)


def _outside_optimizer(report: Report, probed_seconds: float) -> float:
    """Caps a probed time, which is inflated, at the usual time of its phase."""
    return min(probed_seconds * 1e3, report.median_ms.get("forward", float("inf")))


def _merged(
    transfers: dict[Transfer, Tally], recorder: Recorder
) -> dict[Transfer, tuple[Tally, float]]:
    """Joins the reads that one call makes on several lines of an optimizer or of the Trainer.

    Each value holds their tally, and the milliseconds that they waited.
    """
    firsts: dict[Transfer, Transfer] = {}
    merged: dict[Transfer, tuple[Tally, float]] = {}
    for transfer, tally in transfers.items():
        site, is_named = transfer.site, transfer.purpose in _PURPOSES
        key = transfer._replace(site=site._replace(origin=None)) if site else transfer
        key = key._replace(name="") if is_named else key
        first = firsts.setdefault(key, transfer) if transfer.optimizer or is_named else transfer
        total, waited = merged.get(first, (Tally(), 0.0))
        total.absorb(tally)
        merged[first] = total, waited + tally.count * recorder.ledger.wait_ms(transfer)
    return merged


def _in_place_findings(report: Report, recorder: Recorder) -> list[Finding]:
    notable_ms = max(_NOTABLE_MS, _NOTABLE_STEP_SHARE * report.median_ms.get("total", 0))
    findings = []
    for site, timing in recorder.ops.in_place.items():
        if timing.meta_seconds * 1e3 > notable_ms:
            message = (
                f"in-place ops outside the optimizer take {timing.seconds * 1e3:.1f} ms a step, "
                f"{timing.meta_seconds / timing.seconds:.0%} of it in meta references"
            )
            tally = Tally(timing.calls, first_steps=recorder.ops.steps[-1:])
            remedy = remedies.for_in_place(has_shim=timing.has_shim)
            saving = _outside_optimizer(report, timing.meta_seconds)
            findings.append(_finding("tracing", message, remedy, site, tally, saving))
    return findings


def _advice(report: Report, recorder: Recorder) -> list[Finding]:
    """What a run could still gain, even if it has no findings."""
    advice = []
    if size := recorder.live_gradient_bytes:
        message = (
            f"{size / 2**20:,.1f} MB of gradients are alive at the sync, so the device keeps and "
            "writes them out, and cannot fuse them into the update"
        )
        advice.append(Finding("gradients", message, remedies.LIVE_GRADIENTS, 1))
    if report.median_ms:
        advice += _optimizer_advice(report, recorder) + _capture_advice(report, recorder)
    return _ranked(advice)


def _optimizer_advice(report: Report, recorder: Recorder) -> list[Finding]:
    """Advises our class for an optimizer that is slow without any finding, as under the shim."""
    kind = next(filter(match_of, recorder.optimizer_classes), None)
    spent, whole = report.median_ms["optimizer"], report.median_ms["total"]
    if kind is None or spent <= max(_NOTABLE_MS, _NOTABLE_STEP_SHARE * whole):
        return []
    remedy = remedies.for_optimizer(kind)
    if any(finding.remedy.startswith(remedy) for finding in report.findings):
        return []
    message = f"{remedies.qualified_name(kind)} is traced op by op, in {spent:.1f} ms a step"
    return [Finding("optimizer", message, remedy, 1, saving_ms=spent)]


def _capture_advice(report: Report, recorder: Recorder) -> list[Finding]:
    timed = [step for step in report.steps if not step.warmup and not step.probed]
    transfers = recorder.ledger.tallies(warmup=False)
    if (
        recorder.used_dynamo
        or statistics.median(step.compiles for step in timed)
        or any(x.kind == "fallback" and not x.optimizer for x in transfers)
    ):
        return []
    median, waited = report.median_ms, statistics.median(step.read_ms for step in timed)
    waits = {
        x: tally.count * recorder.ledger.wait_ms(x) / report.steady.steps
        for x, tally in transfers.items()
    }
    waited = max(waited - sum(ms for x, ms in waits.items() if x.optimizer), 0)
    traced = min(
        median["forward"] + median["backward"] - waited,
        _LONGEST_OP_MS * statistics.median(step.traced_ops for step in timed),
    )
    # The same command also swaps the optimizer, and ends the reads of the attention mask.
    swaps = any(map(remedies.run_would_swap, recorder.optimizer_classes))
    swapped = median["optimizer"] if swaps else 0.0
    if traced <= max(_NOTABLE_MS, (median["total"] - waited - swapped) / 2):
        return []
    message = f"forward and backward trace the same graph again, in up to {traced:.1f} ms a step"
    if swaps:
        message += f", and the optimizer, which the same command swaps, in {swapped:.1f} ms"
    saving = traced + swapped + sum(ms for x, ms in waits.items() if x.purpose == "mask")
    passes = max(recorder.backward_passes / (report.warmup.steps + report.steady.steps), 1)
    recording = _RECORDING_START_MS + _RECORDING_COST * traced / passes * recorder.loss_graphs.count
    steps = int(float(f"{max(recording / traced, 10):.1g}"))
    return [Finding("capture", message, remedies.for_capture(steps), 1, saving_ms=saving)]


def _transfer_finding(transfer: Transfer, tally: Tally, saving_ms: float) -> Finding:
    if transfer.kind == "sync":
        name = _PURPOSES.get(transfer.purpose, transfer.name)
        what = plural(tally.count, "host read") + (f" ({name})" if name else "")
        remedy = remedies.for_read(transfer)
    else:
        what = f"{plural(tally.count, 'CPU fallback')} of {transfer.name}"
        remedy = remedies.for_fallback(transfer.shape_from_data, transfer.optimizer)
    message = f"{what} in {tally.when()}"
    if transfer.optimizer:
        message += f", inside {remedies.qualified_name(transfer.optimizer)}.step()"
    if transfer.site is None:
        message += "; no probed step showed the line"
    return _finding(transfer.kind, message, remedy, transfer.site, tally, saving_ms)


def _meta_findings(
    ranking: list[RankedOp], steps: list[int], optimizer_ms: float | None
) -> list[Finding]:
    total_ms = sum(entry.op.total_ms for entry in ranking)
    meta_ms = sum(entry.op.meta_ms for entry in ranking)
    if meta_ms <= _NOTABLE_META_SHARE * total_ms:
        return []
    worst = sorted((e for e in ranking if e.op.meta_ms), key=lambda e: -e.op.meta_ms)[:3]
    message = (
        f"meta references and decompositions take {meta_ms / total_ms:.0%} of the time of the "
        f"optimizer's ops, most of all in {', '.join(entry.op.name for entry in worst)}"
    )
    op, optimizer, site, has_shim = worst[0]
    remedy = remedies.for_meta_references(optimizer, has_shim=has_shim)
    # A replacement saves the whole update, and the shim only its meta references.
    saving = (optimizer_ms or total_ms) * (1 if match_of(optimizer) else meta_ms / total_ms)
    return [_finding("tracing", message, remedy, site, Tally(op.calls, first_steps=steps), saving)]


def _finding(
    kind: Kind, message: str, remedy: str, site: Site | None, tally: Tally, saving_ms: float
) -> Finding:
    file, line, origin = site or (None, None, None)
    steps = tuple(tally.first_steps)
    return Finding(kind, message, remedy, tally.count, steps, file, line, origin, saving_ms)


def _uncaptured(report: Report, recorder: Recorder) -> list[Finding]:
    """Capture reports a line once in a process, so earlier ones count if the run was captured."""
    findings = []
    for line, (_, cause, remedy, caller) in list(obstacles.reported.items()):
        if line in recorder.earlier_obstacles:
            if not report.warmup.captured_nodes + report.steady.captured_nodes:
                continue
            cause += " (met before this profile began)"
        origin = None if caller == line else f"{display_path(line.file)}:{line.number}"
        message = f"traced on every call: {cause}"
        findings.append(Finding("uncaptured", message, remedy, 1, (), *caller, origin))
    for name, ops in recorder.uncaptured_models.most_common():
        if ops >= _NOTABLE_OPS:
            message = f"{name} is not captured, and traces {plural(ops, 'op')} a step"
            findings.append(Finding("uncaptured", message, remedies.for_uncaptured_model(), 1))
    return findings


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
