"""Runs the contenders and gathers their figures."""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from xla_optim.compat import xla_runtime
from xla_optim.tools.bench.modes import Mode

WARM_UP_STEPS = 3
STEPS_PER_TURN = 5


class BenchError(RuntimeError):
    pass


class _Contender:
    def __init__(self, mode: Mode, model: str, folder: Path, cpu_time: bool) -> None:
        self.mode, self.weights = mode, folder / f"{mode.key}.pt"
        self.samples: list[dict[str, float]] = []
        self._wants_cpu_time = cpu_time
        self._cpu_times: list[float] = []
        self._log = folder / f"{mode.key}.log"
        self._pipe, workers_end = multiprocessing.Pipe()
        with workers_end, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", str(workers_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[workers_end.fileno()],
                env=mode.environment(),
            )
        self._pipe.send((model, mode))

    def ask(self, method: str, argument: object) -> Any:
        with contextlib.suppress(ConnectionError):
            self._pipe.send((method, argument))
        return self.reply()

    def reply(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            return self._pipe.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=30)  # For the end of its traceback.
        raise BenchError(f"{self.mode.label.strip()} failed:\n{self._log.read_text()[-4000:]}")

    def take_turn(self) -> None:
        # The first step of a turn is dropped, since another process has just used the CPU's caches.
        self.samples += self.ask("run", STEPS_PER_TURN + 1)[1:]
        if self._wants_cpu_time:
            self._cpu_times += self.ask("run_for_cpu_time", STEPS_PER_TURN)

    def finish(self) -> dict[str, Any]:
        totals = self.ask("finish", self.weights)
        self.close()
        medians = {key: statistics.median(s[key] for s in self.samples) for key in self.samples[0]}
        if self._cpu_times:
            medians["host_cpu_ms"] = statistics.median(self._cpu_times)
        return {"label": self.mode.label, **medians, **totals}

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def compare(
    modes: Sequence[Mode],
    model: str,
    turns: int,
    progress: Callable[[str], None],
    *,
    cpu_time: bool = False,
) -> dict[str, Any]:
    """Median times per step. Counts and compile time cover the whole run, unless named per step.

    `cpu_time` adds steps that measure the CPU time of the host's thread.
    """
    rows: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        progress(f"starting {len(modes)} processes")
        contenders = []
        for mode in modes:
            contenders.append(_Contender(mode, model, Path(folder), cpu_time))
            cleanup.callback(contenders[-1].close)
        for contender in contenders:  # They import side by side, and are timed one at a time.
            contender.reply()
        for number, contender in enumerate(contenders, start=1):
            progress(f"[{number}/{len(modes)}] compiling {contender.mode.label.strip()}")
            hardware = contender.ask("warm_up", WARM_UP_STEPS)
            if hardware != "CPU":  # An accelerator serves one process at a time.
                for _ in range(turns):
                    contender.take_turn()
                rows[contender.mode.key] = contender.finish()
        if not rows:  # Taking turns spreads the machine's noise evenly.
            for turn in range(turns):
                progress(f"timing, turn {turn + 1} of {turns}")
                for contender in contenders:
                    contender.take_turn()
            rows = {contender.mode.key: contender.finish() for contender in contenders}
        _add_weight_differences(contenders, rows)
    steps_per_turn = STEPS_PER_TURN + 1 + (STEPS_PER_TURN if cpu_time else 0)
    return {
        "model": model,
        "hardware": hardware,
        "torch": str(torch.__version__),
        "torch_xla": xla_runtime.installed_version(),
        "steps": WARM_UP_STEPS + turns * steps_per_turn + 1,
        "rows": rows,
        "ratios": _ratios(rows),
    }


def _add_weight_differences(contenders: list[_Contender], rows: dict[str, dict[str, Any]]) -> None:
    paths = {c.mode.key: c.weights for c in contenders if c.mode.optimizer}
    if "torch" in paths:
        expected = torch.load(paths.pop("torch"), weights_only=True)
        for key, path in paths.items():
            pairs = zip(torch.load(path, weights_only=True), expected, strict=True)
            rows[key]["weight_difference"] = max((a - b).abs().max().item() for a, b in pairs)


def _ratios(rows: dict[str, dict[str, Any]]) -> dict[str, float]:
    ratios = {}

    def add(title: str, top: str, bottom: str, figure: str, less: float = 0.0) -> None:
        if top in rows and bottom in rows and rows[bottom].get(figure, 0.0) > less:
            ratios[title] = (rows[top][figure] - less) / (rows[bottom][figure] - less)

    idle = rows["none"]["step_and_sync_ms"] if "none" in rows else 0.0
    with_sync = "step() + sync(), less no optimizer" if "none" in rows else "step() + sync()"
    library = rows["torch"]["label"].rpartition(".")[0] if "torch" in rows else ""
    for peer, name in (("torch", library), ("syncfree", "syncfree")):
        add(f"step(): {name} / ours", peer, "ours", "step_ms")
        add(f"{with_sync}: {name} / ours", peer, "ours", "step_and_sync_ms", idle)
        add(f"whole step: {name} / ours", peer, "ours", "whole_ms")
    for figure, name in (
        ("compile_s", "compile time"),
        ("run_ms", "run time"),
        ("peak_mb", "peak memory"),
    ):
        add(f"{name}: ours / {library}", "ours", "torch", figure)
    add("step(): torch.optim / with our shim", "torch", "shim", "step_ms")
    add("step(): with our shim / with torch's switch", "shim", "torch_switch", "step_ms")
    add("step(): with clipping and skipping / ours", "guarded", "ours", "step_ms")
    add("step(): with ema_decay / ours", "ema", "ours", "step_ms")
    for figure, clock in (("host_ms", "host time"), ("host_cpu_ms", "host CPU time")):
        for peer, name in (("torch", library), ("compiled", "openxla")):
            add(f"{clock} of the whole step: {name} / captured", peer, "captured", figure)
    for key in rows:
        if key != "Adam":
            add(f"step(): {key} / Adam", key, "Adam", "step_ms")
    return ratios
