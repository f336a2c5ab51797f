"""Trains the transformer of `precision.py` with AdamW and each kind of Muon, and plots the loss.

Each takes its best of three rates, by the held-out loss at the end. The data, the schedule and the
seed are those of `eight_bit_training.py`, and so are the libraries that it needs.
"""

import argparse
import dataclasses
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from eight_bit_training import FROM_SCRATCH, given_parameters, train

import xla_optim

RATES_OF_ADAMW, RATES_OF_MUON = (1e-3, 3e-3, 1e-2), (3e-3, 1e-2, 3e-2)
OPTIMIZERS = {
    "AdamW": given_parameters(xla_optim.AdamW),
    "Muon": xla_optim.muon_with_adamw,
    "Polar Express": partial(xla_optim.muon_with_adamw, muon={"ns_coefficients": "polar_express"}),
    "NorMuon": partial(xla_optim.muon_with_adamw, kind=xla_optim.NorMuon),
    "8-bit Muon": partial(xla_optim.muon_with_adamw, muon={"state_bits": 8}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("muon.png"))
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    print("| held-out loss | at each rate | | |\n|---|---|---|---|")
    for (name, make), style in zip(OPTIMIZERS.items(), ["-", "-", "--", "-.", ":"], strict=True):
        rates = RATES_OF_ADAMW if name == "AdamW" else RATES_OF_MUON
        jobs = [dataclasses.replace(FROM_SCRATCH, lr=lr, steps=args.steps) for lr in rates]
        curves = {job.lr: train(job, 0, make) for job in jobs}
        finals = {lr: curve[-1][1] for lr, curve in curves.items()}
        cells = [f"{loss:.4f} (lr={lr})" for lr, loss in finals.items()]
        print(f"| {' | '.join([name, *cells])} |", flush=True)
        best = min(finals, key=finals.get)
        axes.plot(*zip(*curves[best][1:], strict=True), style, label=f"{name}, lr={best}")
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.plot, dpi=100)
