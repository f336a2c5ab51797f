"""Host time of an unchanged Trainer script under `python`, `run` and `run --capture`.

The three jobs warm up together, and then take turns. CPU time is the training thread's. Wall time
also counts its waits for the device. Each loss is the mean that the Trainer logs for a turn.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

JOB = Path(__file__).with_name("trainer_job.py")
MODELS = {"gpt2": "GPT-2", "llama-lora": "Llama with LoRA"}
CONTENDERS = {
    "python": [],
    "xla-optim run": ["-m", "xla_optim", "run"],
    "xla-optim run --capture": ["-m", "xla_optim", "run", "--capture"],
}
WARM_UP_TURNS = 2  # The step after the first log has a new graph.
# Compiling would take most of the run. This slows the device, and leaves tracing as it is.
DEFAULTS = {
    "PJRT_DEVICE": "CPU",
    "HF_HUB_OFFLINE": "1",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


class Job:
    def __init__(self, words, stack):
        self.errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.errors,
                text=True,
                env=DEFAULTS | dict(os.environ),
            )
        )
        self.turns = []

    def start_turn(self):
        print(file=self.process.stdin, flush=True)

    def finish_turn(self):
        for line in self.process.stdout:
            if line.startswith("turn "):
                self.turns.append(json.loads(line.removeprefix("turn ")))
                return
        self.errors.seek(0)
        sys.exit(f"{self.errors.read()}\n{' '.join(self.process.args)} ended early")

    def median_ms(self, clock):
        return 1e3 * statistics.median(x for y in self.turns[WARM_UP_TURNS:] for x in y[clock])


def measure(jobs, turns, *, are_running):
    for turn in range(WARM_UP_TURNS + turns):
        for together in [jobs] if turn < WARM_UP_TURNS else [[job] for job in jobs]:
            if turn or not are_running:
                for job in together:
                    job.start_turn()
            for job in together:
                job.finish_turn()


def report(model, jobs):
    plain, *_ = jobs.values()
    for name, job in jobs.items():
        cells = [
            f"{job.median_ms(clock):.1f} | {plain.median_ms(clock) / job.median_ms(clock):.2f}x"
            for clock in ("cpu", "wall")
        ]
        pairs = zip(job.turns, plain.turns, strict=True)
        cells.append(
            "" if job is plain else f"{max(abs(a['loss'] / b['loss'] - 1) for a, b in pairs):.3%}"
        )
        print(f"| {model} | {name} | {' | '.join(cells)} |", flush=True)


def compare(commands, models, turns):
    """Prints a table, and returns each model's CPU times. Each command trains all the models."""
    print("| model | command | CPU ms | ratio | wall ms | ratio | largest difference in loss |")
    times = {}
    with contextlib.ExitStack() as stack:
        jobs = {name: Job(words, stack) for name, words in commands.items()}
        for index, model in enumerate(models):
            measure(list(jobs.values()), turns, are_running=index == 0)
            report(model, jobs)
            times[model] = [job.median_ms("cpu") for job in jobs.values()]
            for job in jobs.values():
                job.turns.clear()
        for job in jobs.values():
            job.process.communicate("\n")
    return times


def draw(times, path):
    figure, panels = plt.subplots(
        1, len(times), figsize=(8.5, 2.1), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (model, ms) in zip(panels[0], times.items(), strict=True):
        bars = axes.barh(list(CONTENDERS), ms, color=["#9aa4b2", "#79aaf5", "#1f6feb"])
        axes.bar_label(bars, [f"{x:.0f} ms" for x in ms], padding=4)
        axes.set(xticks=[], xlim=(0, 1.25 * max(map(max, times.values()))), ylim=(2.5, -0.5))
        axes.set_title(MODELS[model], loc="left", fontsize=10)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.suptitle("Host CPU time of one step of an unchanged Trainer script", fontsize=11)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--chart", type=Path, help="also draw the CPU times into this file")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--turns", type=int, default=3, help="timed turns of each job")
    parser.add_argument("--steps", type=int, default=4, help="in a turn; the first is not timed")
    args = parser.parse_args()
    if args.turns < 1 or args.steps < 2:
        parser.error("it takes at least one turn of two steps")
    sizes = {"layers": args.layers, "turns": WARM_UP_TURNS + args.turns, "steps": args.steps}
    script = [str(JOB), *args.models, *(f"--{name}={value}" for name, value in sizes.items())]
    commands = {name: [*prefix, *script] for name, prefix in CONTENDERS.items()}
    times = compare(commands, args.models, args.turns)
    if args.chart:
        draw(times, args.chart)


if __name__ == "__main__":
    main()
